//! The table in `docs/engines.md` is generated. `UPDATE_GENERATED=1 ./dev test` rewrites it.

use inferry_engine::Protocol;
use inferry_generation::Capabilities;

fn table() -> String {
    fn yes_or_400(able: bool) -> String {
        if able { "yes" } else { "400" }.to_owned()
    }
    type Cell = fn(&Capabilities) -> String;
    let rows: [(&str, Cell); 12] = [
        ("`seed`", |able| {
            match (able.seeded, able.seeds.end().count_ones(), *able.seeds.start()) {
                (false, ..) => "a warning".to_owned(),
                (_, bits, 0) => format!("{bits} bits, from 0"),
                (_, bits, _) => format!(
                    "{} bits{}",
                    bits + 1,
                    able.unset_seed.map(|seed| format!("; {seed} is none")).unwrap_or_default()
                ),
            }
        }),
        ("`repetition_penalty`", |able| format!("up to {}", able.max_repetition_penalty)),
        ("`min_tokens`", |able| yes_or_400(able.min_tokens)),
        ("`logit_bias`", |able| format!("{} entries", able.max_logit_bias)),
        ("`allowed_token_ids`", |able| yes_or_400(able.allowed_token_ids)),
        ("`bad_words`", |able| yes_or_400(able.bad_words)),
        ("`cache_salt`", |able| yes_or_400(able.cache_salt)),
        ("Each constraint", |able| yes_or_400(able.constraints)),
        ("Reasoning before a constrained answer", |able| {
            if able.structural_tags { "yes" } else { "no" }.to_owned()
        }),
        ("`top_logprobs`, `prompt_logprobs`", |able| format!("up to {}", able.max_top_logprobs)),
        ("Logprobs are taken", |able| {
            if able.raw_logprobs { "before sampling fields" } else { "after them" }.to_owned()
        }),
        ("`return_hidden_states`", |able| yes_or_400(able.hidden_states)),
    ];
    let line = |first: &str, cell: &dyn Fn(Protocol) -> String| {
        format!("| {first} | {} |\n", Protocol::ALL.map(cell).join(" | "))
    };
    let head =
        line("Field", &|protocol| protocol.name().to_owned()) + &line("---", &|_| "---".to_owned());
    head + &rows
        .map(|(field, cell)| line(field, &|protocol| cell(&protocol.capabilities())))
        .concat()
}

#[test]
fn the_docs_table_matches_the_capabilities() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/engines.md");
    let page = std::fs::read_to_string(path).unwrap();
    let start = page.find("| Field | vllm-smg").unwrap();
    let end = start + page[start..].find("\n\n").unwrap() + 1;
    if std::env::var_os("UPDATE_GENERATED").is_some() {
        std::fs::write(path, [&page[..start], &table(), &page[end..]].concat()).unwrap();
    } else {
        assert_eq!(page[start..end], table(), "run `UPDATE_GENERATED=1 ./dev test`");
    }
}
