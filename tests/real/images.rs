//! SmolVLM, on an engine that takes images.

use inferry_testkit::{picture, png};

use crate::*;

const MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
const RED: [u8; 3] = [230, 0, 0];
const BLUE: [u8; 3] = [0, 0, 230];

fn asking(colours: &[[u8; 3]], question: &str) -> Value {
    let pictures = colours.iter().map(|&colour| picture(&png(64, colour)));
    let content = Value::from_iter(pictures.chain([json!({"type": "text", "text": question})]));
    let messages = json!([{"role": "user", "content": content}]);
    json!({"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 40})
}

/// Its text and its count of the prompt.
async fn vllms_answer(job: &Value) -> Value {
    let reply = over_http("/v1/chat/completions", job).await;
    assert!(reply["choices"].is_array(), "{reply}");
    json!([reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]])
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn answers_about_pictures_equal_those_of_vllms_http_server() {
    let (fleet, subject) = (Fleet::start().await, format!("llm.v1.chat.{MODEL}"));
    for (colours, word) in [(&[RED][..], "red"), (&[BLUE], "blue"), (&[RED, BLUE], "")] {
        let job = asking(colours, "What colour is this?");
        let ours = fleet.bus.request(&subject, &job).await;
        let text = &ours["choices"][0]["text"];
        assert_eq!(
            json!([text, ours["usage"]["prompt_tokens"]]),
            vllms_answer(&job).await,
            "{ours}"
        );
        assert!(text.as_str().unwrap().to_lowercase().contains(word), "{text}");
    }
    let too_many = fleet.bus.request(&subject, &asking(&[RED; 9], "And these?")).await;
    assert_eq!(too_many["code"], 400, "{too_many}");
    let mut cut = asking(&[], "And this?");
    cut["messages"][0]["content"][0] = picture(&png(64, RED)[..50]);
    let cut = fleet.bus.request(&subject, &cut).await;
    assert_eq!(cut["code"], 400, "{cut}");
}

#[tokio::test]
#[ignore = "needs a real engine: ./dev real"]
async fn an_answer_about_a_picture_survives_the_killing_of_its_worker() {
    let mut fleet = Fleet::start().await;
    let mut asked = asking(&[BLUE], "Describe this picture in detail.");
    asked["min_tokens"] = 30.into();
    let job = Job::from_json(asked.to_string().as_bytes()).unwrap();
    let answer = fleet.through_a_kill(MODEL, &job, 4).await;
    let ours = json!([answer.choices[0].text, answer.usage.prompt_tokens]);
    assert_eq!(ours, vllms_answer(&asked).await);
}
