//! Clusters on loopback. Faults strike nodes that are processes of their own.

mod balancing;
mod calls;
mod cancel;
mod command;
mod exactly_once;
mod fault_rounds;
mod founding;
mod guards;
mod handoff_rounds;
pub mod in_process;
mod late_replicas;
mod load;
mod lost_node;
mod moves;
pub mod node;
mod observer;
mod pipelining;
mod processes;
mod restarts;
mod ring;
