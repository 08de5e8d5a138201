//! Faults of a node's machine: its disk is lost or fills up, its power fails, or its address changes.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Signal;

use super::fault_rounds::Strike;
use super::node::Order;
use super::processes::{ALL, Cluster, new_addresses};
use crate::support::volume::{self, Volume};
use crate::support::{TempDir, temp_dir};

/// RocksDB resumes after a full disk only with room for a memtable.
const VOLUME_MEBIBYTES: u64 = 192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MachineFault {
    WipeDisk,
    FillDisk,
    PowerLoss,
    ChangeAddress,
}

/// The disks and the addresses of three nodes. It must outlive their cluster.
pub struct Machines {
    /// `None` where none can be mounted. The nodes then use `plain_directory`.
    volumes: Option<Vec<Volume>>,
    plain_directory: TempDir,
    /// A node changes between this address and its present one.
    spare_addresses: Vec<String>,
}

impl Machines {
    pub fn new() -> Self {
        let volumes = ALL.into_iter().map(|_| Volume::new(VOLUME_MEBIBYTES)).collect();
        Self { volumes, plain_directory: temp_dir(), spare_addresses: ALL.map(new_addresses()).into() }
    }

    pub fn start_cluster(&self, keeps_no_log: bool) -> Cluster {
        let mut cluster = Cluster::start_of(ALL.len(), |index, setup| {
            setup.keeps_no_log = keeps_no_log;
            // Only the store is on the disk, and not the files that the test keeps beside it.
            fs::create_dir(self.get_store_directory(index)).unwrap();
            symlink(self.get_store_directory(index), &setup.dir).unwrap();
        });
        cluster.spare_seeds.clone_from(&self.spare_addresses);
        cluster.reconnect();
        cluster
    }

    fn get_store_directory(&self, index: usize) -> PathBuf {
        let root = self.volumes.as_ref().map(|volumes| volumes[index].root());
        root.unwrap_or(self.plain_directory.path().into()).join(index.to_string())
    }

    /// The nodes that are left running go on from their failpoints.
    pub fn inject(&mut self, fault: MachineFault, cluster: &mut Cluster, victims: &[usize]) {
        match (fault, &self.volumes) {
            (MachineFault::FillDisk, volumes) => {
                cluster.has_disk_faults = true;
                volumes.iter().for_each(|volumes| volume::fill(&volumes[victims[0]].root()));
                cluster.places().for_each(|index| cluster.order(index, Order::Relent));
                thread::sleep(Duration::from_millis(800));
            }
            (MachineFault::PowerLoss, Some(volumes)) => {
                // A machine that has lost its power does not go on to see its disk fail.
                victims.iter().for_each(|&index| cluster.signal(index, Signal::STOP));
                victims.iter().for_each(|&index| volume::cut_power(&volumes[index].root()));
                victims.iter().for_each(|&index| cluster.kill(index));
                cluster.running_places().for_each(|index| cluster.order(index, Order::Relent));
            }
            _ => Strike::Kill.deal(cluster, victims),
        }
    }

    pub fn repair(&mut self, fault: MachineFault, cluster: &mut Cluster, victims: &[usize]) {
        for &index in victims {
            let volume = self.volumes.as_ref().map(|volumes| &volumes[index]);
            match fault {
                MachineFault::FillDisk => {
                    return volume.iter().for_each(|volume| volume::free(&volume.root()));
                }
                MachineFault::PowerLoss => volume.iter().for_each(|volume| volume.remount()),
                MachineFault::WipeDisk => {
                    fs::remove_dir_all(self.get_store_directory(index)).unwrap();
                    fs::create_dir(self.get_store_directory(index)).unwrap();
                }
                MachineFault::ChangeAddress => {
                    std::mem::swap(&mut cluster.setup(index).address, &mut self.spare_addresses[index]);
                    cluster.spare_seeds.clone_from(&self.spare_addresses);
                }
            }
        }
        // Every node has the same command line.
        victims.iter().for_each(|&index| cluster.restart_with_join(index, cluster.list_addresses()));
    }
}
