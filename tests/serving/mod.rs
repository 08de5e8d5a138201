//! The server, through raw gRPC calls. The runtimes have threads of their own, so that clients can hang
//! up while a test is blocked in stopping its server.

mod bad_requests;
mod cutover;
mod guards;
mod notifications;
mod oxia_map;
mod protocol;
mod slow_clients;
