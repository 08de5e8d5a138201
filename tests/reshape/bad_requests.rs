use std::time::Duration;

use shardsplit::ErrorKind::{Invalid, Refused};
use shardsplit::{Balance, Merge, Policy, Reshard, Split};

use crate::support::*;

#[test]
fn each_is_refused_with_its_cause_and_changes_nothing() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(4).open().unwrap();
    // Shard 4 has three hashes, and shard 1 one record.
    store.split(Split::of(0).at(2)).unwrap();
    store.put((0..).map(key).find(|key| store.shard_for(key).unwrap() == 1).unwrap(), "v").unwrap();
    let catalog = || std::fs::read(dir.path().join("CATALOG")).unwrap();
    let before = catalog();

    let split = |split: Split| store.split(split).map(drop);
    let merge = |merge: Merge| store.merge(merge).map(drop);
    let policy = |policy| store.set_policy(policy);
    let (sized, inside) = (Policy { split_bytes: Some(1 << 20), ..Policy::default() }, 1 << 30);
    for (outcome, kind, cause) in [
        (split(Split::of(1).at(inside + 9).at(inside + 5)), Invalid, "each above the one before"),
        (split(Split::of(1).at(inside + 5).at(inside + 5)), Invalid, "each above the one before"),
        (split(Split::of(1).at(inside + 5).at(u32::MAX)), Invalid, "must be from 1073741824"),
        (split(Split::of(3).at(u32::MAX).at(0)), Invalid, "must be from"),
        (split(Split::of(1).at(inside).parts(2)), Invalid, "cannot also"),
        (split(Split::of(1).parts(1)), Invalid, "from 2 to 256"),
        (split(Split::of(1).parts(257)), Invalid, "from 2 to 256"),
        (split((0..256).map(|step| inside + step).fold(Split::of(1), Split::at)), Invalid, "from 2 to 256"),
        (split(Split::of(4).parts(4)), Refused, "too few hashes"),
        (split(Split::of(1).balanced(Balance::Bytes)), Refused, "too few partition keys"),
        (split(Split::of(2).balanced(Balance::Load)), Refused, "no recent requests"),
        (merge([1, 3].into()), Refused, "shard 2 lies between"),
        (merge([1, 2, 1].into()), Invalid, "named twice"),
        (merge([3, 3].into()), Invalid, "named twice"),
        (merge([1].into()), Invalid, "from 2 to 256"),
        (merge(Merge::of(0..)), Invalid, "from 2 to 256"),
        (merge([0, 1].into()), Refused, "no shard 0"),
        (merge(Merge::of([1, 2]).max_rate(0)), Invalid, "above zero"),
        (store.reshard(0).map(drop), Invalid, "from 1 to 4,096"),
        (store.reshard(Reshard::to(4097)).map(drop), Invalid, "from 1 to 4,096"),
        (policy(Policy { split_bytes: Some(0), ..sized }), Invalid, "at least 64 KiB"),
        (policy(Policy { split_requests: Some(0), ..sized }), Invalid, "above zero"),
        (policy(Policy { merge_bytes: Some(600 << 10), ..sized }), Invalid, "loop"),
        (policy(Policy { split_requests: Some(9), cooldown: Duration::ZERO, ..sized }), Invalid, "cooldown"),
        (policy(Policy { hold: Duration::MAX, ..sized }), Invalid, "a year"),
        (policy(Policy { shards_min: 9, shards_max: 8, ..sized }), Invalid, "in that order"),
    ] {
        let error = outcome.expect_err(cause);
        assert!(error.kind() == kind && error.to_string().contains(cause), "{cause}: {error:?}");
    }
    assert!(catalog() == before && shard_ids(&store) == [4, 5, 1, 2, 3]);
    assert_eq!(store.split(Split::of(4).parts(3)).unwrap().children.len(), 3);
}
