//! A folder in which OpenTofu plans a module, and then applies that very plan.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use postern_cloud::{Account, Environment};
use secrecy::ExposeSecret;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::watch;

use crate::{Module, Plan};

const PLAN: &str = "saved.tfplan";
const PROVIDER_LOCK: &str = ".terraform.lock.hcl";
/// Where OpenTofu leaves a state that it could not send.
const UNSENT_STATE: &str = "errored.tfstate";

/// How long OpenTofu has once it is asked to end. Only an apply has anything to save.
const TIME_TO_SAVE: Duration = Duration::from_secs(120);
const TIME_TO_END: Duration = Duration::from_secs(10);

/// How OpenTofu is run.
pub struct Tofu<'a, A: ?Sized> {
    pub program: &'a Path,
    pub account: &'a A,
    /// A provider may be over a gigabyte, so workspaces share it.
    pub provider_cache: &'a Path,
    /// For all that it prints. Being no pipe, it does not end OpenTofu should this process die.
    pub output: &'a File,
    /// Once it is true, OpenTofu is asked to save its state and end.
    pub stop: watch::Receiver<bool>,
}

/// It had no chance to save its state or free its lock.
#[derive(Debug, thiserror::Error)]
#[error("OpenTofu was killed, perhaps for want of memory")]
pub struct Killed;

pub struct Workspace<'a, A: ?Sized> {
    pub tofu: &'a Tofu<'a, A>,
    pub dir: PathBuf,
}

impl<A: Account + ?Sized> Workspace<'_, A> {
    /// Starts afresh, with the state where `backend` says.
    pub async fn init(
        &self,
        module: &Module,
        variables: &Value,
        backend: &Value,
    ) -> anyhow::Result<()> {
        self.send_unsent_state().await?;
        let write = || {
            if self.dir.exists() {
                fs::remove_dir_all(&self.dir)?;
            }
            for (name, text) in &module.files {
                fs::create_dir_all(self.dir.join(name).with_file_name(""))?;
                fs::write(self.dir.join(name), text)?;
            }
            // Unlike a .tf.json file, this one holds no templates.
            fs::write(
                self.dir.join("terraform.tfvars.json"),
                variables.to_string(),
            )?;
            fs::write(
                self.dir.join("backend.tf.json"),
                json!({"terraform": {"backend": backend}}).to_string(),
            )?;
            fs::create_dir_all(self.tofu.provider_cache)
        };
        write().with_context(|| format!("cannot write {}", self.dir.display()))?;
        self.run(&["init", "-no-color"], false).await.map(drop)
    }

    /// Prints the plan, and saves it.
    pub async fn plan(&self, destroys: bool) -> anyhow::Result<Plan> {
        self.plan_with(&[format!("-destroy={destroys}")]).await
    }

    /// The same for just these resources and what they rest on, or for all if none is named.
    pub async fn plan_only(&self, targets: &[String]) -> anyhow::Result<Plan> {
        self.plan_with(&Vec::from_iter(
            targets.iter().map(|address| format!("-target={address}")),
        ))
        .await
    }

    async fn plan_with(&self, options: &[String]) -> anyhow::Result<Plan> {
        let out = format!("-out={PLAN}");
        let arguments = ["plan", "-no-color", &out]
            .into_iter()
            .chain(options.iter().map(String::as_str));
        self.run(&Vec::from_iter(arguments), false).await?;
        serde_json::from_slice(&self.run(&["show", "-json", PLAN], true).await?)
            .context("cannot read OpenTofu's plan")
    }

    pub async fn apply(&self) -> anyhow::Result<()> {
        self.run(&["apply", "-no-color", PLAN], false)
            .await
            .map(drop)
    }

    pub async fn outputs(&self) -> anyhow::Result<BTreeMap<String, Value>> {
        let all: BTreeMap<String, Value> =
            serde_json::from_slice(&self.run(&["output", "-json"], true).await?)?;
        Ok(all
            .into_iter()
            .map(|(name, mut output)| (name, output["value"].take()))
            .collect())
    }

    /// `module`, held to the version of the provider that [`Self::init`] chose.
    pub fn pin(&self, mut module: Module) -> Module {
        module.files.extend(
            fs::read_to_string(self.dir.join(PROVIDER_LOCK))
                .map(|text| (PROVIDER_LOCK.into(), text)),
        );
        module
    }

    pub async fn send_unsent_state(&self) -> anyhow::Result<()> {
        if self.dir.join(UNSENT_STATE).exists() {
            let kept = || {
                format!(
                    "the latest state is only in {}",
                    self.dir.join(UNSENT_STATE).display()
                )
            };
            self.run(&["state", "push", UNSENT_STATE], false)
                .await
                .with_context(kept)?;
            fs::remove_file(self.dir.join(UNSENT_STATE))?;
        }
        Ok(())
    }

    /// Returns its standard output if that `is_read`, and otherwise prints it.
    async fn run(&self, arguments: &[&str], is_read: bool) -> anyhow::Result<Vec<u8>> {
        let (
            Tofu {
                program,
                output,
                stop,
                ..
            },
            verb,
        ) = (self.tofu, arguments[0]);
        let mut stop = stop.clone();
        ensure!(!*stop.borrow(), "it was stopped");
        let mut command = self.command();
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stderr(output.try_clone()?);
        command.stdout(if is_read {
            Stdio::piped()
        } else {
            output.try_clone()?.into()
        });
        let child = command
            .spawn()
            .with_context(|| format!("cannot run OpenTofu as {}", program.display()))?;
        let id = child.id().map(|id| Pid::from_raw(id as i32));

        let pass_on_stop = async {
            if stop.wait_for(|stop| *stop).await.is_ok() {
                let _ = id.map(|id| kill(id, Signal::SIGINT));
                // It waits for ever for a server that is silent.
                tokio::time::sleep(if verb == "apply" {
                    TIME_TO_SAVE
                } else {
                    TIME_TO_END
                })
                .await;
                let _ = id.map(|id| killpg(id, Signal::SIGKILL));
            }
            std::future::pending().await
        };
        let ended = tokio::select! { ended = child.wait_with_output() => ended?, never = pass_on_stop => never };
        match ended.status.code() {
            Some(0) => Ok(ended.stdout),
            Some(_) => bail!("`tofu {verb}` failed; its output says why"),
            None if *stop.borrow() => bail!("it was stopped, and OpenTofu had to be killed"),
            None => Err(Killed.into()),
        }
    }

    fn command(&self) -> Command {
        let Tofu {
            program,
            account,
            provider_cache,
            ..
        } = self.tofu;
        let mut command = Command::new(program);
        // In a group of its own, since a second interrupt would end it with its state unsaved.
        command.current_dir(&self.dir).process_group(0);
        let Environment { removes, sets } = account.environment();
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let changes_a_run = name.starts_with("TF_") && name != "TF_CLI_CONFIG_FILE";
            if changes_a_run || removes(&name) || name.starts_with("POSTERN_") {
                command.env_remove(name);
            }
        }
        command.envs(
            sets.iter()
                .map(|(name, value)| (name, value.expose_secret())),
        );
        command.env("TF_PLUGIN_CACHE_DIR", provider_cache);
        command.envs([
            ("TF_IN_AUTOMATION", "1"),
            ("TF_INPUT", "0"),
            ("CHECKPOINT_DISABLE", "1"),
        ]);
        command
    }
}
