use shardsplit::{HashRange, JobKind, Reshard, Split, Store};

use crate::support::*;

fn is_even(store: &Store, shards: u32) -> bool {
    store.shards().unwrap().iter().map(|shard| shard.hashes).eq(HashRange::ALL.divide(shards))
}

#[test]
fn it_does_what_its_plan_says_from_any_layout() {
    let dir = temp_dir();
    let store = open(&dir);
    load(&store, 2000);
    let expected = records(&store);
    store.split(Split::of(0).at(5).at(0x7fff_ffff).at(0xf000_0000)).unwrap();
    for shards in [4, 6, 5, 5, 1] {
        let (before, plan) = (shard_ids(&store), store.plan_reshard(shards).unwrap());
        assert_eq!(shard_ids(&store), before);
        let reports = store.reshard(Reshard::to(shards).verify(true)).unwrap();
        let made =
            reports.iter().map(|report| report.children.iter().map(|child| child.hashes).collect::<Vec<_>>());
        assert!(made.eq(plan.steps.into_iter().map(|step| step.children)));
        assert!(is_even(&store, shards as u32) && records(&store) == expected);
    }
}

#[test]
fn one_that_was_cut_short_goes_on_when_it_is_run_again() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(4).open().unwrap();
    load(&store, 4000);
    let job = store.start_reshard_step(Reshard::to(6).max_rate(1)).unwrap().unwrap();
    assert_eq!(job.kind(), JobKind::Reshard);
    store.close().unwrap();
    let store = builder(&dir).resume_jobs(false).open().unwrap();
    assert_eq!(store.reshard(6).unwrap()[0].children, job.children());
    assert!(is_even(&store, 6) && records(&store).len() == 4000);
}

#[test]
fn it_does_not_finish_a_paused_job_that_leads_elsewhere() {
    let dir = temp_dir();
    let store = builder(&dir).initial_shards(2).open().unwrap();
    load(&store, 4000);
    store.pause(&store.start_reshard_step(Reshard::to(1).max_rate(1)).unwrap().unwrap()).unwrap();
    assert!(store.reshard(8).unwrap_err().to_string().contains("already in job 1, a merge"));
}

#[test]
fn one_with_a_step_that_would_not_fit_is_refused_whole() {
    let Some(volume) = volume::Volume::new(64) else { return };
    let store =
        builder(volume.root().join("store")).initial_shards(2).feed_retention(NO_RETENTION).open().unwrap();
    let mut value = vec![0; 12 << 20];
    fastrand::fill(&mut value);
    store.put(right("large"), value).unwrap();
    store.compact().unwrap();
    store.trim_feed().unwrap();
    volume::fill_to(&volume.root(), 80);
    assert_eq!((kind(store.reshard(4)), shard_ids(&store)), (shardsplit::ErrorKind::Refused, vec![0, 1]));
}
