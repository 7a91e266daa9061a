//! `postern-lab`: the demo and the benchmark, as `./dev` runs them.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use clap::Parser;
use nix::libc;
use postern_lab::{bench, demo, sandbox};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

#[derive(Parser)]
enum Cli {
    /// Tell Postern's story in the lab
    Demo {
        /// Keep the lab up afterwards, and print how to use it
        #[arg(long)]
        stay: bool,
    },
    /// Compare Postern with wireguard-go, and measure what policy costs
    Bench {
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
    /// Run a program under a kernel that refuses TUN and UDP offloads
    #[command(hide = true)]
    RefuseOffloads {
        #[arg(trailing_var_arg = true, required = true)]
        command: Vec<String>,
    },
}

fn main() -> anyhow::Result<ExitCode> {
    match Cli::parse() {
        Cli::RefuseOffloads { command } => {
            refuse_offloads()?;
            return Err(Command::new(&command[0]).args(&command[1..]).exec().into());
        }
        _ if !sandbox::is_inside() => {
            let mut inside = sandbox::spawn(std::env::args().skip(1)).map_err(anyhow::Error::msg)?;
            let _lifeline = inside.stdin.take();
            demo::note_process(inside.id());
            return Ok(if inside.wait()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Cli::Demo { stay } => demo::run(stay),
        Cli::Bench { rounds } => bench::run(rounds.max(1)),
    }
    Ok(ExitCode::SUCCESS)
}

/// By seccomp, so that the shipped binaries meet a real refusal and need no switch for it.
fn refuse_offloads() -> anyhow::Result<()> {
    let argument =
        |index: u8, value: u64| SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value);
    let udp = |option: i32| SeccompRule::new(vec![argument(1, libc::SOL_UDP as u64)?, argument(2, option as u64)?]);
    let rules = BTreeMap::from([
        (libc::SYS_ioctl, vec![SeccompRule::new(vec![argument(1, libc::TUNSETOFFLOAD)?])?]),
        (libc::SYS_setsockopt, vec![udp(libc::UDP_SEGMENT)?, udp(libc::UDP_GRO)?]),
    ]);
    let refusal = SeccompAction::Errno(libc::EINVAL as u32);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
