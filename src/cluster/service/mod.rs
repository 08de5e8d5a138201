//! Our own two services. Each call is one call on the async backend.

mod admin;
mod data;
mod each;

use tonic::{Response, Status};

use super::wire::error::failed;

type Answer<T> = Result<Response<T>, Status>;

async fn answer<T: Into<U>, U>(call: impl Future<Output = crate::Result<T>>) -> Answer<U> {
    call.await.map(|answer| Response::new(answer.into())).map_err(failed)
}
