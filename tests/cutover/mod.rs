//! The fence, and what can happen around it.

mod back_pressure;
mod cancel;
mod competing_requests;
mod failed_step;
mod half_saved_catalog;
mod held_writes;
mod pause_and_resume;
mod range_delete_once;
mod trim_during_hand_over;
