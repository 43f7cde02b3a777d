//! Engines that come and go.

use crate::*;

#[tokio::test]
async fn a_file_adds_and_removes_engines_and_a_bad_one_changes_nothing() {
    let (bus, folder) = (Bus::start().await, tempfile::tempdir().unwrap());
    let engines = [(); 2].map(|()| PacedEngine::start(Duration::from_millis(20)));
    let path = folder.path().join("engines.txt");
    let write = |text: &str| std::fs::write(&path, text).unwrap();
    let line = format!("worker --engine-file {}", path.display());
    write("# None yet.\nlocalhost:1\n");
    let (code, said) = inferry(&bus, &line).await;
    assert!(code == 1 && said.contains("line 2"), "{said}");

    write("");
    let line = format!("{line} --nats {}", bus.server.url());
    let mut worker = Process::spawn(INFERRY, &Vec::from_iter(line.split(' ')));
    worker.logged("waiting for an engine").await;
    write(&format!("\u{feff}# GPUs\r\n\r\n  {}  # the first\r\n", engines[0].url()));
    bus.reach(&mut worker).await;
    let gateway = Gateway::start(&bus, "").await;
    let swap = async {
        engines[0].until(|calls| calls.open == 1).await;
        write(&engines[1].url());
        worker.logged("engine removed").await;
        worker.logged_times("engine in service", 2).await;
        assert_eq!(gateway.complete(MODEL, 1).await.0, 200);
    };
    let ((status, answer), ()) = tokio::join!(gateway.complete(MODEL, 400), swap);
    assert_eq!((status, &answer["continuations"]), (200, &Value::Null));
    assert_eq!(engines.each_ref().map(|engine| engine.calls().opened), [1, 1]);

    write("nonsense");
    worker.logged("kept the old engines").await;
    assert_eq!(gateway.complete(MODEL, 1).await.0, 200);
    write("");
    worker.logged_times("engine removed", 2).await;
    assert_eq!(gateway.complete(MODEL, 1).await.0, 503);
    write(&engines[0].url());
    worker.logged_times("engine in service", 3).await;
    assert_eq!(gateway.complete(MODEL, 1).await.0, 200);
}

#[tokio::test]
async fn a_name_stands_for_its_addresses() {
    let (bus, engine) = (Bus::start().await, PacedEngine::start(Duration::ZERO));
    let name = format!("dns://localhost:{}", engine.address().port());
    let mut worker = bus.worker(INFERRY, &["--engine", &name]).await;
    assert!(inferry(&bus, "ask Hi").await.1.starts_with("Once"));
    worker.logged(&format!("engine=\"{}\" queue_ms=", engine.url())).await;
    let (code, said) = inferry(&bus, "worker --engine dns://localhost").await;
    assert!(code == 1 && said.contains("dns://HOST:PORT"), "{said}");
}
