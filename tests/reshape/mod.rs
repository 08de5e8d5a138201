//! Splits in many ways, merges, links, reshards and the policy.

mod bad_requests;
mod balanced;
mod link;
mod link_cleanup;
mod many_children;
mod merge;
mod merge_feed;
mod policy;
mod reshard;
mod traffic;
