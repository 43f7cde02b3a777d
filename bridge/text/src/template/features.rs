//! Which shapes of chat a template takes, found by rendering samples. A history is fitted by these
//! alone, and never by whether it renders, so a prompt's start stays the same as its chat grows.

use serde_json::{Value, json};

use super::messages::ROLES;
use super::parts;
use super::probe::{IDS, NAMES, QUESTION, TEXT, THOUGHT, call, calling, chat_turn};

/// The names under which templates look for earlier reasoning.
pub(super) const REASONING_KEYS: [&str; 4] =
    ["reasoning", "reasoning_content", "thinking", "tool_plan"];
const VALUES: [&str; 2] = ["Probed_value", "Probed_other"];

/// Renders messages. `None` if the template refuses them.
pub(super) type Render<'a> = &'a dyn Fn(Vec<Value>) -> Option<String>;

/// Where it has a system turn: first, after another that is first, after a user's, and after an answer.
#[derive(Clone, Copy, Default)]
pub(super) struct Places {
    pub first: bool,
    pub second: bool,
    pub later: bool,
    pub after_answer: bool,
}

#[derive(Default)]
pub(crate) struct TemplateFeatures {
    pub(super) knows_developer_role: bool,
    pub(super) shows_system: Places,
    /// The same, where the turn also stays in its place.
    pub(super) keeps_system: Places,
    /// It refuses two turns of one role in a row.
    pub(super) alternates: bool,
    /// The roles whose text parts it joins by itself.
    pub(super) roles_with_parts: Vec<&'static str>,
    /// The roles in whose turns it writes something for an image.
    pub(super) roles_with_images: Vec<&'static str>,
    /// Those of [`REASONING_KEYS`] that it reads.
    pub(super) reasoning_keys: Vec<&'static str>,
    pub(super) needs_reasoning: bool,
    /// It refuses a message that has reasoning, text and calls.
    pub(super) refuses_full_message: bool,

    /// It renders a message's calls only if the content is null.
    pub(super) needs_null_content: bool,
    pub(super) needs_text_arguments: bool,
    pub(super) renders_calls: bool,
    pub takes_several_calls: bool,
    pub(super) refuses_short_ids: bool,
    pub refuses_long_ids: bool,
    /// It writes a call's id where the model expects `functions.NAME:POSITION`, as Kimi's does.
    pub(super) needs_named_ids: bool,
    /// Only their order tells which call a result is for.
    pub(super) ignores_result_ids: bool,
    pub(super) needs_result_names: bool,
}

impl TemplateFeatures {
    pub(super) fn of(source: &str, render: Render) -> Self {
        let reads = |key: &&str| {
            let quoted = [format!(".{key}"), format!("'{key}'"), format!("\"{key}\"")];
            quoted.iter().any(|spelling| source.contains(spelling))
        };
        let reasoning_keys: Vec<_> = REASONING_KEYS.into_iter().filter(reads).collect();
        let with_reasoning = |mut turn: Value| {
            if turn["role"] == "assistant" {
                reasoning_keys.iter().for_each(|key| turn[key] = "".into());
            }
            turn
        };
        let answered = [chat_turn("user", QUESTION), chat_turn("assistant", TEXT)];
        let needs_reasoning = render(answered.to_vec()).is_none()
            && render(answered.map(with_reasoning).to_vec()).is_some();
        let render: Render = &|turns| match needs_reasoning {
            true => render(turns.into_iter().map(with_reasoning).collect()),
            false => render(turns),
        };

        let mut features =
            Self { reasoning_keys: reasoning_keys.clone(), needs_reasoning, ..Self::default() };
        features.find_roles(reads(&"developer"), render);
        features.find_calls(render);
        features.find_parts(render);
        features
    }

    fn find_roles(&mut self, mentions_developer: bool, render: Render) {
        let places = |roles: &[&str]| {
            let text = |at| format!("Probed_turn_{at}");
            let turns = roles.iter().enumerate().map(|(at, role)| chat_turn(role, text(at)));
            let prompt = render(turns.collect())?;
            let places = Vec::from_iter((0..roles.len()).map(|at| prompt.find(&text(at))));
            let is_shown = |(role, place): (&&str, &Option<_>)| {
                place.is_some() || matches!(*role, "user" | "assistant")
            };
            roles
                .iter()
                .zip(&places)
                .all(is_shown)
                .then(|| Vec::from_iter(places.into_iter().flatten()))
        };
        self.knows_developer_role = mentions_developer && places(&["developer", "user"]).is_some();
        let other = if self.knows_developer_role { "developer" } else { "system" };
        let found = [
            places(&["system", "user"]),
            places(&["system", "system", other, "user"]),
            places(&["system", "user", "system", "assistant", "user", other]),
            places(&["system", "user", "assistant", other, "system", "user"]),
        ];
        let [first, second, later, after_answer] = found.each_ref().map(Option::is_some);
        self.shows_system = Places { first, second, later, after_answer };
        let [first, second, later, after_answer] =
            found.map(|places| places.is_some_and(|it| it.is_sorted()));
        self.keeps_system = Places { first, second, later, after_answer };
        self.alternates = places(&["user"]).is_some() && places(&["user", "user"]).is_none();
    }

    fn find_calls(&mut self, render: Render) {
        let after_question = |turns: &[Value]| {
            let prompt = render([&[chat_turn("user", QUESTION)], turns].concat())?;
            Some(prompt.rsplit_once(QUESTION)?.1.to_owned())
        };
        let has_all = |turn: &String, count| VALUES[..count].iter().all(|it| turn.contains(it));
        // A dict as Python prints it is no JSON, so such a template is meant to get the text.
        let mut best = None;
        for shape in [(false, false), (false, true), (true, false), (true, true)] {
            (self.needs_text_arguments, self.needs_null_content) = shape;
            let turn = after_question(&[self.calling(&IDS[..1])]).filter(|it| has_all(it, 1));
            let flaw = |it: &String| it.contains("{'probe_a'") || it.contains(r#"{\"probe_a"#);
            if let Some(turn) = turn
                && best.as_ref().is_none_or(|(_, best)| flaw(best) && !flaw(&turn))
            {
                best = Some((shape, turn));
            }
        }
        (self.needs_text_arguments, self.needs_null_content) =
            best.as_ref().map_or((false, false), |(shape, _)| *shape);
        let Some((_, turn)) = best else { return };
        self.renders_calls = true;
        self.needs_named_ids = turn.contains(IDS[0]) && !turn.contains(NAMES[0]);
        self.takes_several_calls =
            after_question(&[self.calling(&IDS)]).is_some_and(|it| has_all(&it, 2));

        let result = |id: &str, text| json!({"role": "tool", "tool_call_id": id, "content": text});
        let mut named = result(IDS[0], TEXT);
        named["name"] = NAMES[0].into();
        let takes = |id, result| after_question(&[self.calling(&[id]), result]).is_some();
        let takes_id = |id| takes(id, result(id, TEXT));
        let (takes_nine, takes_named) = (takes_id(IDS[0]), takes(IDS[0], named));
        let refuses = ["c1", "call_0123456789abcdefghijklmn"].map(|id| takes_nine && !takes_id(id));
        [self.refuses_short_ids, self.refuses_long_ids] = refuses;
        self.needs_result_names = takes_named && !takes_nine;

        let answered = |[first, second]: [&str; 2]| {
            after_question(&[self.calling(&IDS), result(first, TEXT), result(second, THOUGHT)])
        };
        self.ignores_result_ids = answered(IDS) == answered([IDS[1], IDS[0]]);

        self.refuses_full_message = self.reasoning_keys.iter().any(|key| {
            let renders = |text: &str| {
                let mut turn = self.calling(&IDS[..1]);
                (turn["content"], turn[key]) = (text.into(), "A thought".into());
                after_question(&[turn]).is_some()
            };
            renders("") && !renders(TEXT)
        });
    }

    fn find_parts(&mut self, render: Render) {
        let texts = ["Part one", "Part two"];
        let [one, two] = texts.map(parts::text);
        for role in ROLES {
            let chat = |content: Value| {
                let (user, mut message) = (chat_turn("user", QUESTION), chat_turn(role, content));
                message["tool_call_id"] = IDS[0].into();
                render(match role {
                    "user" => vec![message],
                    "assistant" => vec![user, message],
                    "tool" => vec![user, self.calling(&IDS[..1]), message],
                    _ => vec![message, user],
                })
            };
            // A template that knows no parts prints them as data.
            let type_count = |prompt: &str| prompt.matches("type").count();
            let usual_count = chat("Hi".into()).as_deref().map_or(0, type_count);
            let shown = |parts| chat(parts).filter(|prompt| type_count(prompt) == usual_count);
            let has_both = shown(json!([one, two]))
                .is_some_and(|prompt| texts.iter().all(|text| prompt.contains(text)));
            let has_image = shown(json!([parts::image((0, 0)), one])).is_some_and(|prompt| {
                prompt.contains(texts[0])
                    && Some(prompt.len()) > shown(json!([one])).map(|it| it.len())
            });
            self.roles_with_parts.extend(has_both.then_some(role));
            self.roles_with_images.extend(has_image.then_some(role));
        }
    }

    /// A turn with a call for each id, in the shape that has been found so far.
    fn calling(&self, ids: &[&str]) -> Value {
        let calls = ids.iter().zip(VALUES).map(|(id, value)| {
            let arguments = json!({"probe_a": value});
            let text = || arguments.to_string().into();
            call(id, NAMES[0], if self.needs_text_arguments { text() } else { arguments.clone() })
        });
        calling(if self.needs_null_content { Value::Null } else { "".into() }, calls)
    }
}
