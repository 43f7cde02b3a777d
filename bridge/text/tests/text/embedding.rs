//! The tokenizers of embedding models, against the library that defines them.

use inferry_generation::Pooling;
use inferry_schemas::{Detokenize, JobKind, Tokenize};

use serde_json::json;

use crate::*;

const TEXTS: [&str; 4] =
    ["Unaffordable ferries, really?", " Café 潮汐 🦀\n\tend ", "[CLS] a [SEP] <s> b </s>", " "];

async fn load_embedder(name: &str) -> (Arc<Model>, tokenizers::Tokenizer) {
    let names = ["tokenizer.json", "tokenizer_config.json", "config.json"];
    let files = inferry_files::from_source(name, &names).await.unwrap();
    let mut engine = engine();
    engine.capabilities.pooling = Some(Pooling::new("test", &[1.0]));
    let mut library = tokenizers::Tokenizer::from_bytes(&files["tokenizer.json"]).unwrap();
    library.with_padding(None);
    (load_on(&files, engine), library)
}

#[tokio::test]
async fn word_piece_and_unigram_give_the_librarys_ids_and_read_them_back() {
    for (name, read_back) in [
        ("sentence-transformers/all-MiniLM-L6-v2", "unaffordable ferries, really?"),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", TEXTS[0]),
    ] {
        let (model, library) = load_embedder(name).await;
        let plan = model.plan(JobKind::Embedding, &Job::embedding(TEXTS)).unwrap();
        for (index, text) in TEXTS.into_iter().enumerate() {
            let expected = library.encode(text, true).unwrap();
            assert_eq!(&*plan.generation(index).prompt, expected.get_ids(), "{name}: {text}");
            let query = Tokenize::from_json(json!({"prompt": text}).to_string().as_bytes());
            assert_eq!(model.tokenize(query.unwrap()).unwrap().tokens, expected.get_ids());
        }
        let query = json!({"tokens": &*plan.generation(0).prompt, "skip_special_tokens": true});
        let query = Detokenize::from_json(query.to_string().as_bytes()).unwrap();
        assert_eq!(model.detokenize(&query).unwrap().prompt, read_back);
    }
}
