//! A prompt that is too long, in each API's own words. Agents look for those to shorten a history.

use inferry_schemas::JobError;

pub(crate) fn for_openai(error: &JobError) -> String {
    let message = error.message.trim_end_matches('.');
    match lengths(message) {
        (_, Some(context)) => {
            format!("{message}. This model's maximum context length is {context} tokens.")
        }
        _ => format!("{message}. This model's maximum context length is exceeded."),
    }
}

pub(crate) fn for_anthropic(error: &JobError) -> String {
    let message = &error.message;
    match lengths(message) {
        // Agents drop as many tokens as the two numbers differ by.
        (Some(prompt), Some(context @ 1..)) if prompt >= context => {
            let most = context.min(prompt - 1);
            format!("prompt is too long: {prompt} tokens > {most} maximum ({message})")
        }
        _ => format!("prompt is too long: {message}"),
    }
}

/// The prompt's and the context's, as far as the worker's message has them.
fn lengths(message: &str) -> (Option<u32>, Option<u32>) {
    let Some((before, after)) = message.split_once(" tokens and the context holds ") else {
        return (None, None);
    };
    let prompt = before.rsplit_once(" has ").and_then(|(_, count)| count.parse().ok());
    (prompt, after.split_once(':').and_then(|(count, _)| count.parse().ok()))
}
