//! The files in `json/` are generated from the types. `UPDATE_GENERATED=1 ./dev test` rewrites them.

use inferry_schemas::{Control, Frame, Job, ServedModel};
use schemars::schema_for;

#[test]
fn the_json_schema_files_match_the_types() {
    let schemas = [
        ("job", schema_for!(Job)),
        ("frame", schema_for!(Frame)),
        ("control", schema_for!(Control)),
        ("served-model", schema_for!(ServedModel)),
    ];
    for (name, schema) in schemas {
        let path = format!("{}/json/{name}.schema.json", env!("CARGO_MANIFEST_DIR"));
        let generated = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        if std::env::var_os("UPDATE_GENERATED").is_some() {
            std::fs::write(&path, &generated).unwrap();
        }
        let committed = std::fs::read_to_string(&path).unwrap();
        assert!(committed == generated, "{path} is stale: run `UPDATE_GENERATED=1 ./dev test`");
    }
}
