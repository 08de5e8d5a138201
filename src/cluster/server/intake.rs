//! The budget for requests that are on their way in.
//!
//! A request is in memory, whole, before it can ask for room in the write queue. So each message is
//! charged by the length in its header, before the rest of it is read. One that does not fit is
//! turned away and not made to wait, since waiting streams would use up their connection's window.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;

use crate::cluster::wire::{MESSAGE_BYTES_MAX, error};

/// Room for the largest message, and for others beside it.
const BUDGET_BYTES: usize = 256 << 20;
/// The limit on calls is bound enough for these, and large messages cannot keep them out.
const FREE_BYTES: usize = 16 << 10;
/// A flag, and the message's length.
const HEADER_BYTES: usize = 5;

pub struct Intake {
    budget: Arc<Semaphore>,
    stall_timeout: Duration,
}

/// What the last message of a request was charged. The body and its handler both hold it.
pub type Charge = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

/// Passes a body on one message at a time.
struct Meter {
    intake: Arc<Intake>,
    body: Incoming,
    received: Bytes,
    /// Of the message that is being passed on.
    left_bytes: usize,
    charge: Charge,
    is_stream: bool,
}

impl Intake {
    pub fn new(stall_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { budget: Arc::new(Semaphore::new(BUDGET_BYTES)), stall_timeout })
    }

    /// If it `is_stream`, asking for the next message frees the last.
    pub fn meter(self: &Arc<Self>, body: Incoming, charge: Charge, is_stream: bool) -> Body {
        let meter =
            Meter { intake: self.clone(), body, received: Bytes::new(), left_bytes: 0, charge, is_stream };
        let step = |mut meter: Meter| async move {
            Ok::<_, Status>(meter.next().await?.map(|data| (Frame::data(data), meter)))
        };
        Body::new(StreamBody::new(Box::pin(stream::try_unfold(meter, step))))
    }
}

impl Meter {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        if self.left_bytes == 0 && self.is_stream {
            self.charge.lock().take();
        }
        while self.received.len() < if self.left_bytes == 0 { HEADER_BYTES } else { 1 } {
            let Some(data) = self.receive().await? else {
                // The decoder reports a message that is cut short.
                return Ok(Some(std::mem::take(&mut self.received)).filter(|rest| !rest.is_empty()));
            };
            self.received = match self.received.is_empty() {
                true => data,
                false => [&self.received[..], &data].concat().into(),
            };
        }
        if let (0, Some(&[_, length @ ..])) = (self.left_bytes, self.received.first_chunk::<HEADER_BYTES>()) {
            let length = u32::from_be_bytes(length);
            self.left_bytes = HEADER_BYTES + length as usize;
            // The decoder refuses a longer one, and says why.
            if (FREE_BYTES..=MESSAGE_BYTES_MAX).contains(&(length as usize)) {
                let charge = self.intake.budget.clone().try_acquire_many_owned(length);
                *self.charge.lock() =
                    Some(charge.map_err(|_| error::turned_away("the server is taking in too much already"))?);
            }
        }
        let data = self.received.split_to(self.left_bytes.min(self.received.len()));
        self.left_bytes -= data.len();
        Ok(Some(data))
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Status> {
        let frame = match self.is_stream && self.left_bytes == 0 && self.received.is_empty() {
            true => self.body.frame().await,
            false => tokio::time::timeout(self.intake.stall_timeout, self.body.frame())
                .await
                .map_err(|_| Status::deadline_exceeded("the client stalled in the middle of a request"))?,
        };
        let frame = frame.transpose().map_err(|error| Status::from_error(error.into()))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }
}
