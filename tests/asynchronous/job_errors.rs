//! What a job's handle reports after its server has restarted.

use shardsplit::{AsyncStore, ErrorKind, ServerOptions, Split};

use crate::support::serving::on_any_port;
use crate::support::{load, open, temp_dir};

#[tokio::test(flavor = "multi_thread")]
async fn only_an_ended_job_is_reported_as_ended() {
    let directory = temp_dir();
    let store = open(&directory);
    load(&store, 2000);
    // Other tests do not bind this address, so its port stays free across the restarts.
    let server = store.serve(ServerOptions { listen: "127.1.24.1:0".into(), ..on_any_port() }).unwrap();
    let options = ServerOptions { listen: server.address().to_string(), ..on_any_port() };
    let client = AsyncStore::connect(server.address()).await.unwrap();
    let job = client.start_split(Split::of(0).max_rate(1)).await.unwrap();
    drop(server);

    let server = store.serve(ServerOptions { token: "secret".parse().ok(), ..options.clone() }).unwrap();
    let error = job.progress().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("token"), "{error}");
    drop(server);

    store.cancel(&store.jobs()[0]).unwrap();
    let _server = store.serve(options).unwrap();
    let error = job.wait().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Io && error.to_string().contains("has ended"), "{error}");
}
