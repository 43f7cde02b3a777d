//! CSV, TSV, Parquet and bare bodies.

use std::io::Write;
use std::sync::Arc;

use parquet::basic::{Compression, ZstdLevel};
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::*;

const PROMPTS: [&str; 3] = ["Tide, or no tide; which?", "Say \"é\"\non two lines", "潮"];
const CLEAN: &str =
    "id,prompt\n7,\"Tide, or no tide; which?\"\n8,\"Say \"\"é\"\"\non two lines\"\n9,潮\n";

async fn run(site: &Site, name: &str, bytes: impl AsRef<[u8]>, flags: &str) -> Ended {
    std::fs::write(site.path(name), bytes).unwrap();
    let _ = std::fs::remove_file(site.path("out.jsonl"));
    let line = format!("run {name} --output out.jsonl --model {MODEL} {flags}");
    site.batch(&Vec::from_iter(line.split_whitespace())).await
}

/// The bodies of a batch's rows, as the store has them.
async fn stored(site: &Site, seqs: std::ops::RangeInclusive<u64>) -> Vec<Value> {
    let id = site.list().await.pop().unwrap()["id"].take();
    let mut rows = Vec::new();
    for seq in seqs {
        let subject = format!("$JS.API.DIRECT.GET.inferry~llm~{}", id.as_str().unwrap());
        rows.push(site.bus.request(&subject, &json!({"seq": seq})).await);
    }
    rows
}

fn parquet(prompts: &[Option<&str>], compression: Compression) -> Vec<u8> {
    let schema = "message m { required int64 ID; optional binary Prompt (UTF8); }";
    let properties = WriterProperties::builder().set_compression(compression).build();
    let (schema, mut bytes) = (Arc::new(parse_message_type(schema).unwrap()), Vec::new());
    let mut file = SerializedFileWriter::new(&mut bytes, schema, Arc::new(properties)).unwrap();
    for (first, prompts) in (7..).step_by(2).zip(prompts.chunks(2)) {
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        let ids = Vec::from_iter((first..).take(prompts.len()));
        column.typed::<Int64Type>().write_batch(&ids, None, None).unwrap();
        column.close().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        let texts = Vec::from_iter(prompts.iter().flatten().map(|&text| ByteArray::from(text)));
        let levels = Vec::from_iter(prompts.iter().map(|it| i16::from(it.is_some())));
        column.typed::<ByteArrayType>().write_batch(&texts, Some(&levels), None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
    }
    file.close().unwrap();
    bytes
}

#[tokio::test]
async fn a_table_is_the_same_batch_however_it_was_saved() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let flags =
        r#"--id-column id --set max_tokens=2 --set messages=[{"role":"system","content":"Hi"}]"#;
    std::fs::write(site.path("in.csv"), CLEAN).unwrap();
    let line = format!("in.csv --model {MODEL} --if-unserved wait {flags}");
    site.submit(&Vec::from_iter(line.split(' '))).await;
    for ((row, id), prompt) in stored(&site, 1..=3).await.iter().zip(7..).zip(PROMPTS) {
        let messages =
            json!([{"role": "system", "content": "Hi"}, {"role": "user", "content": prompt}]);
        let body = json!({"model": MODEL, "max_tokens": 2, "messages": messages});
        let url = "/v1/chat/completions";
        assert_eq!(
            *row,
            json!({"custom_id": id.to_string(), "method": "POST", "url": url, "body": body})
        );
    }

    let _worker = site.worker(&engine.url(), &[]).await;
    run(&site, "in.csv", CLEAN, flags).await.exits(0);
    let expected = site.read("out.jsonl");
    let with = |delimiter: &str| {
        CLEAN
            .replace("id,", "id§")
            .replace("7,", "7§")
            .replace("8,", "8§")
            .replace("9,", "9§")
            .replace('§', delimiter)
    };
    let utf16 =
        format!("\u{feff}{}", with("\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let objects = PROMPTS
        .iter()
        .zip(7..)
        .map(|(text, id)| format!("{}\n", json!({"ID": id, "Prompt": text})));
    let saved: [(&str, Vec<u8>); 12] = [
        ("in.csv", format!("\u{feff}{}", with(";").replace('\n', "\r\n")).into()),
        ("in.csv", CLEAN.replace('\n', "\r").trim_end().into()),
        ("in.csv", format!("sep=;\n{}", with(";")).into()),
        (
            "in.csv",
            format!("Prompts, for Monday,,\n,,\n\n{}\n,\n", CLEAN.replace("9,", ",\n\n9,")).into(),
        ),
        ("in.csv", CLEAN.replace("id,prompt", " ID , Prompt,,").into()),
        ("in.csv", format!("[Draft] questions\n{CLEAN}").into()),
        ("in.tsv", with("\t").into()),
        ("in.txt", utf16),
        ("in.jsonl", objects.collect::<String>().into()),
        ("in.parquet", parquet(&PROMPTS.map(Some), Compression::SNAPPY)),
        ("in", parquet(&PROMPTS.map(Some), Compression::ZSTD(ZstdLevel::default()))),
        ("in.parquet", parquet(&PROMPTS.map(Some), Compression::UNCOMPRESSED)),
    ];
    for (name, bytes) in saved {
        run(&site, name, bytes, flags).await.exits(0).says("Resuming");
        assert_eq!(site.read("out.jsonl"), expected);
    }
}

#[tokio::test]
async fn one_column_and_bare_bodies_need_no_ids() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let flags = "--column Q --endpoint /v1/completions --set echo=true --set max_tokens=0";
    run(&site, "in.csv", "q\nOne, two; three\n\n\"Four\"\n", flags).await.exits(0);
    let output = site.read("out.jsonl");
    assert_eq!(column(&output, "/custom_id"), json!(["1", "2"]));
    assert_eq!(texts(&output), json!(["One, two; three", "Four"]));

    for (text, prompts) in [
        ("q\na\nDefine: p, q, r\n", json!(["a", "Define: p, q, r"])),
        ("kind,q,Is it right?\nx,a,y\nq,b,n\n", json!(["a", "b"])),
        ("n\tq\n1\t\"To be\n2\t5\" long\n", json!(["\"To be", "5\" long"])),
        ("n, q\n1, a\n", json!(["a"])),
    ] {
        run(&site, "in.csv", text, flags).await.exits(0);
        assert_eq!(texts(&site.read("out.jsonl")), prompts);
    }
    let long = json!({"user": "x".repeat(2 << 20), "prompt": "a"}).to_string();
    run(&site, "in.jsonl", long, "").await.exits(0);

    let mut whole = row("whole", json!({"max_tokens": 1}));
    whole["body"].as_object_mut().unwrap().remove("model");
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let bodies = [chat, json!({"prompt": "a", "custom_id": 5, "max_tokens": 3}), whole];
    let text: String = bodies.map(|body| format!("{body}\n")).concat();
    run(&site, "in.jsonl", text, "--set max_tokens=2").await.exits(0);
    let output = site.read("out.jsonl");
    assert_eq!(column(&output, "/custom_id"), json!(["1", 5, "whole"]));
    assert_eq!(column(&output, "/response/body/usage/completion_tokens"), json!([2, 3, 1]));
    assert_eq!(output[0]["response"]["body"]["object"], "chat.completion");
}

#[tokio::test]
async fn a_tables_bad_row_fails_alone_with_its_line() {
    let (site, engine) = (Site::start().await, PacedEngine::start(Duration::ZERO));
    let _worker = site.worker(&engine.url(), &[]).await;
    let text =
        b"Title\nid,prompt\n\na,\"two\nlines\"\nb,\n\n\nc,one, two\nd,caf\xe9\n,no id\ne,fine";
    run(&site, "in.csv", text, "--id-column id --set max_tokens=1").await.exits(SOME_FAILED);
    let output = site.read("out.jsonl");
    assert_eq!(column(&output, "/custom_id"), json!(["a", "b", "c", "d", null, "e"]));
    assert_eq!(column(&output, "/error/line"), json!([null, 6, 9, 10, 11, null]));
    for (line, problem) in
        output[1..].iter().zip([r#""prompt" is empty"#, "3 cells", "not UTF-8", r#""id" is empty"#])
    {
        assert!(line["error"]["message"].as_str().unwrap().contains(problem), "{line}");
    }
    let file = parquet(&[Some("a"), None, Some("c")], Compression::SNAPPY);
    run(&site, "in.parquet", file, "--set max_tokens=1").await.exits(SOME_FAILED);
    assert_eq!(column(&site.read("out.jsonl"), "/error/line"), json!([null, 2, null]));
}

#[tokio::test]
async fn a_table_that_is_wrong_as_a_whole_is_refused_before_anything_runs() {
    let site = Site::start().await;
    let file = parquet(&PROMPTS.map(Some), Compression::SNAPPY);
    let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    zipper.write_all(&vec![b'\n'; 16 << 20]).unwrap();
    let bomb = zipper.finish().unwrap().repeat(65);
    let cases: [(&[u8], &str, &str); 13] = [
        (
            b"Title\nid;question\n1;Why, and how, and when?\n",
            "",
            r#"no column "prompt": set --column to one of ["id", "question"]"#,
        ),
        (CLEAN.as_bytes(), "--id-column key", r#"set --id-column to one of ["id", "prompt"]"#),
        (&file, "--column text", r#"one of ["ID", "Prompt"]"#),
        (br#"{"question": "Why?"}"#, "", r#"one of ["question"]"#),
        (b"prompt,prompt\na,b\n", "", "more than one column"),
        (
            b"id,prompt\n1,a\n\n1,b\n",
            "--id-column id",
            r#"line 4 repeats the custom_id "1" of line 2"#,
        ),
        (b"id,prompt\n1,a\n\n2,\"b\n3,c\n", "", "line 4: a quote is never closed"),
        (b"id,prompt\n1,\"To be\n2,5\" long\n", "", "line 2: a quote"),
        (b"type,text\nprompt,hello\nprompt,bye\n", "", r#"one of ["type", "text"]"#),
        (b"id,prompt\n", "", "no rows"),
        (&file[..file.len() - 9], "", "no Parquet file"),
        (b"PK\x03\x04", "", "save it as CSV"),
        (&bomb, "", "unpacks to more than"),
    ];
    for (bytes, flags, complaint) in cases {
        run(&site, "in", bytes, flags).await.exits(1).says(complaint);
    }
    std::fs::write(site.path("in.csv"), CLEAN).unwrap();
    site.batch(&["run", "in.csv", "--check"]).await.exits(1).says("--model");
    run(&site, "in.csv", CLEAN, "--set stop=END").await.exits(2).says(r#"'stop="END"'"#);
    assert!(site.list().await.is_empty());
}
