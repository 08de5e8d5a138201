//! A small ext4 file system in a file, which a test can fill or cut the power of.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{FallocateFlags, fallocate};

use super::{TempDir, announce, eventually, temp_dir};

const SHUTDOWN: libc::Ioctl = 0x8004_587d_u32 as libc::Ioctl;
const NO_LOG_FLUSH: u32 = 2;

pub struct Volume(TempDir);

impl Volume {
    /// `None`, with a word on standard error, where this process cannot mount one.
    pub fn new(mebibytes: u64) -> Option<Self> {
        Self::mount_or_skip(mebibytes, "extent")
    }

    /// Without extents `fallocate` reserves nothing, as on ZFS, so any write to a file may find the disk full.
    pub fn without_preallocation(mebibytes: u64) -> Option<Self> {
        Self::mount_or_skip(mebibytes, "^extent,^64bit")
    }

    fn mount_or_skip(mebibytes: u64, features: &str) -> Option<Self> {
        static POSSIBLE: LazyLock<bool> = LazyLock::new(|| Volume::mount(8, "extent").is_some());
        if *POSSIBLE {
            return Some(
                Self::mount(mebibytes, features).expect("one volume could be mounted, and this one cannot"),
            );
        }
        announce(format!(
            "SKIPPED {}: it needs root, mkfs.ext4 and loop devices",
            std::thread::current().name().unwrap()
        ));
        None
    }

    fn mount(mebibytes: u64, features: &str) -> Option<Self> {
        let dir = temp_dir();
        File::create(dir.path().join("image")).unwrap().set_len(mebibytes << 20).unwrap();
        fs::create_dir(dir.path().join("root")).unwrap();
        let mkfs = format!("mkfs.ext4 -q -b 4096 -m 0 -i 8192 -O {features} image");
        (run(dir.path(), &mkfs) && run(dir.path(), MOUNT)).then(|| Self(dir))
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    /// Shrinks the device to nothing, so that all I/O that misses the page cache fails with `EIO`.
    pub fn fail_all_io(&self) {
        let image = self.0.path().join("image");
        let listing = Command::new("losetup").args(["-nO", "NAME", "-j"]).arg(&image).output().unwrap();
        let device = String::from_utf8(listing.stdout).unwrap();
        File::create(image).unwrap();
        assert!(run(self.0.path(), &format!("losetup --set-capacity {}", device.trim())));
    }

    /// As after a reboot: the page cache is gone.
    pub fn remount(&self) {
        self.unmount();
        eventually("the volume is mounted", || run(self.0.path(), MOUNT));
    }

    /// A process that another test has just forked may hold our descriptors for a moment.
    fn unmount(&self) {
        eventually("the volume is unmounted", || run(self.0.path(), "umount root"));
    }
}

const MOUNT: &str = "mount -o loop,noinit_itable image root";

impl Drop for Volume {
    fn drop(&mut self) {
        // A failed test may still have files open.
        if std::thread::panicking() { _ = run(self.0.path(), "umount --lazy root") } else { self.unmount() }
    }
}

fn run(dir: &Path, line: &str) -> bool {
    let mut words = line.split(' ');
    Command::new(words.next().unwrap())
        .args(words)
        .current_dir(dir)
        .output()
        .is_ok_and(|output| output.status.success())
}

/// Stops all writing to the volume at `root`, and drops what has not been synced.
pub fn cut_power(root: &Path) {
    assert!(root.with_file_name("image").is_file(), "{root:?} is not a test's volume");
    let dir = File::open(root).unwrap();
    // SAFETY: the descriptor is open, and this request reads one `u32` through its pointer.
    let status = unsafe { libc::ioctl(dir.as_raw_fd(), SHUTDOWN, &NO_LOG_FLUSH) };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
}

/// Takes all the free space of the volume at `root`, until [`free`].
pub fn fill(root: &Path) {
    assert!(root.with_file_name("image").is_file(), "{root:?} is not a test's volume");
    let ballast = File::options().append(true).create(true).open(root.join("ballast")).unwrap();
    let grow = |bytes: u64| match fallocate(
        &ballast,
        FallocateFlags::empty(),
        ballast.metadata().unwrap().len(),
        bytes,
    ) {
        Err(rustix::io::Errno::OPNOTSUPP) => (&ballast).write_all(&vec![0; bytes as usize]).is_ok(),
        result => result.is_ok(),
    };
    for step in [1 << 20, 4096] {
        while grow(step) {}
    }
}

/// Like [`fill`], until so many `percent` of the volume are in use.
pub fn fill_to(root: &Path, percent: u64) {
    let ballast = File::create(root.join("ballast")).unwrap();
    rustix::fs::syncfs(&ballast).unwrap();
    let volume = rustix::fs::statvfs(root).unwrap();
    let blocks = volume.f_bavail - volume.f_blocks * (100 - percent) / 100;
    fallocate(&ballast, FallocateFlags::empty(), 0, blocks * volume.f_frsize).unwrap();
}

pub fn free(root: &Path) {
    fs::remove_file(root.join("ballast")).unwrap();
    rustix::fs::syncfs(File::open(root).unwrap()).unwrap();
}
