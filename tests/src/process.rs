//! A program that runs in the background, until it is stopped or dropped.

use std::fs::{self, OpenOptions};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{wait_until, within};

pub struct Process {
    child: Child,
    log: PathBuf,
    /// Where its own lines start. Those before are an earlier run's.
    log_start: usize,
}

impl Process {
    pub fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .open(&log)
            .unwrap();
        let log_start = file.metadata().unwrap().len() as usize;
        let child = command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .spawn()
            .unwrap();
        Self {
            child,
            log,
            log_start,
        }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()[self.log_start..]).into()
    }

    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} says {text:?}", self.log.display()), || {
            self.log().contains(text)
        });
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for it to end by itself, and returns its exit status.
    pub fn finish(&mut self) -> Option<i32> {
        let what = format!("the writer of {} has ended", self.log.display());
        within(Duration::from_secs(300), &what, || {
            self.child.try_wait().unwrap()
        })
        .code()
    }

    pub fn terminate(&mut self) -> Option<i32> {
        self.ask_to_end();
        self.finish()
    }

    /// SIGTERM, and SIGKILL if it outlasts `grace`.
    pub fn stop_within(mut self, grace: Duration) {
        let began = Instant::now();
        self.ask_to_end();
        wait_until("it has ended or had its time", || {
            !self.is_running() || began.elapsed() >= grace
        });
    }

    /// SIGHUP.
    pub fn hang_up(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGHUP).unwrap();
    }

    /// Stops the process where it is. Its connections stay open.
    pub fn freeze(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGSTOP).unwrap();
    }

    pub fn thaw(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGCONT).unwrap();
    }

    /// SIGKILL.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// The most memory that it has had resident, in MiB.
    pub fn peak_mib(&self) -> f64 {
        self.mib("VmHWM:")
    }

    /// The process's resident memory, without file-backed pages, which the kernel drops and reads again as it likes.
    pub fn own_mib(&self) -> f64 {
        self.mib("RssAnon:")
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id()))
            .unwrap()
            .count()
    }

    /// The processor time that it has had, in seconds.
    pub fn cpu_seconds(&self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap();
        // User and system time, in hundredths.
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(2)
            .map(|it| it.parse::<f64>().unwrap() / 100.0)
            .sum()
    }

    /// The bytes read by each thread whose name starts with `prefix`, in the order of their names.
    pub fn bytes_read_by_threads(&self, prefix: &str) -> Vec<u64> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id()))
            .unwrap()
            .flatten();
        let read = |thread: &fs::DirEntry, file: &str| {
            fs::read_to_string(thread.path().join(file)).unwrap_or_default()
        };
        let mut found: Vec<_> = threads
            .map(|it| (read(&it, "comm"), read(&it, "io")))
            .collect();
        found.retain(|(name, _)| name.starts_with(prefix));
        found.sort();
        found
            .iter()
            .map(|(_, io)| io.split_whitespace().nth(1).unwrap().parse().unwrap())
            .collect()
    }

    fn mib(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let line = line.unwrap_or_else(|| panic!("the writer of {} has ended", self.log.display()));
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    }

    fn ask_to_end(&mut self) {
        if self.is_running() {
            kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM).unwrap();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
