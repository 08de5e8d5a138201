//! `serve`: its settings, its logs, its metrics, and its stop.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use bytesize::ByteSize;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::MetricKindMask;
use rustix::process::{Signal, getpid, kill_process};
use shardsplit::{
    Builder, Durability, PlacementOptions, PlacementRule, SelectorOptions, ServerOptions, Store,
};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::args::{self, Settings, Target};
use crate::config_file::read_settings;
use crate::failure::{Failure, Result};
use crate::{Out, target};

const LATENCY_BUCKETS: [f64; 15] =
    [1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0];
/// The gauges of a retired shard go after this.
const GAUGE_LIFETIME: Duration = Duration::from_secs(10);

pub fn run(target: Target, serve: args::Serve, out: &mut Out) -> Result {
    let (Target { dir, token_file, insecure, .. }, flags) = (target, serve.settings);
    let flags = Settings { dir, token_file, insecure: insecure.then_some(true), ..flags };
    let settings = flags.or(serve.config.as_deref().map(read_settings).transpose()?.unwrap_or_default());
    // All is checked before the store is opened, so that a mistake creates nothing.
    let (builder, options) = (builder(&settings)?, options(&settings)?);
    options.check()?;
    settings.metrics.map(|address| export_metrics(address, options.insecure)).transpose()?;
    log(settings.log.map_or(Level::INFO, Into::into));
    let (signal, signalled) = crossbeam_channel::bounded(1);
    ctrlc::set_handler(move || _ = signal.try_send(())).map_err(Failure::fault)?;

    let store = builder.open()?;
    let server = store.serve(options)?;
    let shards = crate::report::count(store.shards()?.len() as u64, "shard");
    // A server goes on whether or not anyone reads this.
    let _ = writeln!(out, "Serving {shards} on {}", server.address()).and_then(|()| out.flush());
    let _ = signalled.recv();
    tracing::info!("stopping; a second signal ends the process at once, and loses no write");
    std::thread::spawn(move || signalled.recv().map(|()| kill_process(getpid(), Signal::KILL)));
    server.stop();
    Ok(store.close()?)
}

fn builder(settings: &Settings) -> Result<Builder> {
    let dir = settings.dir.as_ref().ok_or_else(|| Failure::usage("`serve` needs a store: add --dir DIR"))?;
    let builder = Store::builder(dir).durability(match settings.durability {
        None | Some(args::Durability::Sync) => Durability::Sync,
        Some(args::Durability::Buffered) => Durability::Buffered,
    });
    Ok(settings
        .cache_size
        .into_iter()
        .fold(builder, |builder, size| builder.cache_bytes(size.as_u64() as usize)))
}

fn options(settings: &Settings) -> Result<ServerOptions> {
    let defaults = ServerOptions::default();
    Ok(ServerOptions {
        listen: settings.listen.clone().unwrap_or(defaults.listen),
        advertise: settings.advertise.clone(),
        tls_cert: settings.tls_cert.clone(),
        tls_key: settings.tls_key.clone(),
        token: target::token(settings.token_file.as_deref(), target::TOKEN_VARIABLE)?,
        admin_token: target::token(settings.admin_token_file.as_deref(), "SHARDSPLIT_ADMIN_TOKEN")?,
        insecure: settings.insecure.unwrap_or(defaults.insecure),
        backup_dir: settings.backup_dir.clone(),
        queue_bytes: settings.queue_size.map_or(defaults.queue_bytes, |size| size.as_u64() as usize),
        connections_max: settings.max_connections.unwrap_or(defaults.connections_max),
        streams_max: settings.max_streams.unwrap_or(defaults.streams_max),
        stall_timeout: settings.stall_seconds.map_or(defaults.stall_timeout, Duration::from_secs),
        oxia_map_timeout: settings.oxia_map_seconds.map_or(defaults.oxia_map_timeout, Duration::from_secs),
        join: settings.join.clone(),
        peer_ca: settings.peer_ca.clone(),
        replicas: settings.replicas.unwrap_or(defaults.replicas),
        election_timeout: settings.election_ms.map_or(defaults.election_timeout, Duration::from_millis),
        grace: settings.grace_seconds.map_or(defaults.grace, Duration::from_secs),
        lease_reads: settings.reads == Some(args::Reads::Lease),
        placement: placement(settings, defaults.placement),
    })
}

fn placement(settings: &Settings, defaults: PlacementOptions) -> PlacementOptions {
    let (bytes, seconds) =
        (|size: ByteSize| size.as_u64(), |set: Option<u64>, unset| set.map_or(unset, Duration::from_secs));
    PlacementOptions {
        rule: settings.placement.map(|placement| match placement {
            args::Placement::Balanced => PlacementRule::Balanced,
            args::Placement::Ring => PlacementRule::Ring,
        }),
        capacity: settings.capacity.map(bytes),
        coordinate: settings.coordinate,
        first_ring: settings.first_ring,
        disk_reserve: settings.disk_reserve.map(bytes),
        rebalance: settings.rebalance.unwrap_or(defaults.rebalance),
        replace_after: seconds(settings.replace_seconds, defaults.replace_after),
        move_rate: settings.move_rate.map(bytes).or(defaults.move_rate),
        handoff_stall: seconds(settings.handoff_stall_seconds, defaults.handoff_stall),
        handoff_time_max: seconds(settings.handoff_seconds, defaults.handoff_time_max),
        selector: SelectorOptions {
            tick: seconds(settings.tick_seconds, defaults.selector.tick),
            dwell: seconds(settings.dwell_seconds, defaults.selector.dwell),
            ..defaults.selector
        },
        ..defaults
    }
}

/// The gRPC libraries stay quiet, since their debug output may show headers. openraft reports each
/// lost message of each group, and a replica that it has stopped shows in `status`.
fn log(level: Level) {
    let own = Targets::new().with_default(level.min(Level::WARN)).with_target("shardsplit", level);
    let own =
        own.with_target("openraft", if level >= Level::DEBUG { LevelFilter::WARN } else { LevelFilter::OFF });
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(own).init();
}

fn export_metrics(address: SocketAddr, insecure: bool) -> Result {
    if !address.ip().is_loopback() && !insecure {
        return Err(Failure::usage("metrics have no TLS or token, so beyond loopback they need --insecure"));
    }
    let exporter = PrometheusBuilder::new()
        .with_http_listener(address)
        .idle_timeout(MetricKindMask::GAUGE, Some(GAUGE_LIFETIME));
    let installed = exporter.set_buckets(&LATENCY_BUCKETS).and_then(PrometheusBuilder::install);
    installed.map_err(|error| Failure::fault(format_args!("cannot serve metrics on {address}: {error}")))
}
