//! `postern-lab`: the demo, the benchmark, the soak and the boot of an image, as `./dev` runs them.

use postern_lab::vm::boot::Boot;
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use clap::Parser;
use nix::libc;
use postern_lab::{Lab, bench, demo, fixture, sandbox, soak};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

#[derive(Parser)]
enum Cli {
    /// Tell Postern's story in the lab
    Demo {
        /// Keep the lab up afterwards, and print how to use it
        #[arg(long)]
        stay: bool,
    },
    /// Compare Postern with other WireGuards, and measure what policy costs and how fast the hub is
    Bench {
        /// Only this part
        part: Option<bench::Part>,
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
    /// Run churn, loss and restarts under checked traffic, and fail on a wrong byte or a leak
    Soak {
        #[arg(default_value = "20m", value_parser = soak::parse_time)]
        time: Duration,
    },
    /// Boot a disk image, and check that it joins, turns healthy and sends all through the tunnel
    Boot(Boot),
    /// Write this build's stored data into a .tar.gz, for tests/fixtures/
    Fixture { file: PathBuf },
    /// Run a program under a kernel that refuses TUN and UDP offloads
    #[command(hide = true)]
    RefuseOffloads {
        #[arg(trailing_var_arg = true, required = true)]
        command: Vec<String>,
    },
    /// Run a program whose setgroups does nothing, as tcpdump needs in a user namespace
    #[command(hide = true)]
    IgnoreSetgroups {
        #[arg(trailing_var_arg = true, required = true)]
        command: Vec<String>,
    },
}

fn main() -> anyhow::Result<ExitCode> {
    match Cli::parse() {
        Cli::RefuseOffloads { command } => {
            return run_under(offload_calls()?, libc::EINVAL, &command);
        }
        Cli::IgnoreSetgroups { command } => {
            return run_under([(libc::SYS_setgroups, vec![])].into(), 0, &command);
        }
        _ if !sandbox::is_inside() => {
            let spawned = sandbox::spawn(std::env::args().skip(1))
                .inspect_err(|why| eprintln!("error: {why}"));
            let Ok(mut inside) = spawned else {
                return Ok(ExitCode::FAILURE);
            };
            let _lifeline = inside.stdin.take();
            demo::note_process(inside.id());
            return Ok(if inside.wait()?.success() {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            });
        }
        Cli::Demo { stay } => demo::run(stay),
        Cli::Soak { time } => {
            return Ok(if soak::run(time) {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            });
        }
        Cli::Boot(boot) => {
            sandbox::prepare_inside();
            boot.run(&mut Lab::new());
        }
        Cli::Fixture { file } => fixture::write(&file),
        Cli::Bench { part, rounds } => bench::run(part, rounds.max(1)),
    }
    Ok(ExitCode::SUCCESS)
}

type Calls = BTreeMap<i64, Vec<SeccompRule>>;

fn offload_calls() -> anyhow::Result<Calls> {
    let argument = |index: u8, value: u64| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
    };
    let udp = |option: i32| {
        SeccompRule::new(vec![
            argument(1, libc::SOL_UDP as u64)?,
            argument(2, option as u64)?,
        ])
    };
    Ok(BTreeMap::from([
        (
            libc::SYS_ioctl,
            vec![SeccompRule::new(vec![argument(1, libc::TUNSETOFFLOAD)?])?],
        ),
        (
            libc::SYS_setsockopt,
            vec![udp(libc::UDP_SEGMENT)?, udp(libc::UDP_GRO)?],
        ),
    ]))
}

/// Becomes `command`, with `calls` answered by `errno`. By seccomp, so a shipped binary needs no switch to meet a refusal.
fn run_under(calls: Calls, errno: i32, command: &[String]) -> anyhow::Result<ExitCode> {
    let answer = SeccompAction::Errno(errno as u32);
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        answer,
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    Err(Command::new(&command[0]).args(&command[1..]).exec().into())
}
