//! A channel that keeps to one store, whatever comes to listen at its address.

use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::{Service, StdError};
use tonic::transport::Channel;

use crate::cluster::wire::StoreId;

/// Names `store_id` in each request, so that a server of another store does nothing of it, and passes
/// on no successful response that does not name it too.
#[derive(Clone)]
pub struct StoreChannel {
    pub channel: Channel,
    /// `None` until the client has chosen its store, and between nodes.
    pub store_id: Option<StoreId>,
}

impl Service<Request<Body>> for StoreChannel {
    type Response = Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<'static, Result<Self::Response, StdError>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), StdError>> {
        self.channel.poll_ready(context).map_err(Into::into)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let store_id = self.store_id;
        store_id.inspect(|store_id| store_id.insert_into(request.headers_mut()));
        let check_response = move |response: Result<Response<Body>, tonic::transport::Error>| {
            let response = response?;
            // A proxy, or a server that is not ready, fails a call without naming a store.
            let is_failure = !response.status().is_success()
                || response.headers().get("grpc-status").is_some_and(|code| code != "0");
            match store_id {
                Some(expected) if !is_failure && StoreId::from_headers(response.headers()) != store_id => {
                    Err(Status::unknown(format!("the response is not from store {expected}")).into())
                }
                _ => Ok(response),
            }
        };
        self.channel.call(request).map(check_response).boxed()
    }
}
