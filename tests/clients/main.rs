//! Every language's client, through the same scenarios and through real workers.

#![cfg(test)]

mod driver;
mod manual;
mod real;
mod scenarios;

const INFERRY: &str = env!("CARGO_BIN_EXE_inferry");
const ROOT: &str = env!("CARGO_MANIFEST_DIR");

macro_rules! suite {
    ($($name:ident: $language:ident),*) => {$(
        mod $name {
            use crate::driver::Language::$language;

            #[tokio::test]
            async fn passes_the_scenarios() {
                crate::scenarios::play_all($language).await;
            }

            #[tokio::test]
            async fn outlives_a_killed_worker() {
                crate::real::outlive_a_killed_worker($language).await;
            }

            #[tokio::test]
            async fn outlives_a_restart_of_nats() {
                crate::real::outlive_a_restart_of_nats($language).await;
            }

            #[tokio::test]
            async fn gives_a_slow_reader_all_of_a_large_answer() {
                crate::real::serve_a_slow_reader($language).await;
            }
        }
    )*};
}

suite!(rust: Rust, python: Python, typescript: TypeScript, go: Go);
