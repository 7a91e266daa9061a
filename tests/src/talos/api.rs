//! The methods of a configured node's API.

use std::sync::Arc;
use std::time::Duration;

use postern_talos::yaml::{self, Node, Value};
use postern_talos_api::messages::machine_service_server::MachineService;
use postern_talos_api::messages::resource::state_server::State;
use postern_talos_api::messages::*;
use tonic::codegen::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use super::machine::Ending;
use super::system::System;
use super::{Hold, NodeEvent, etcd, images, maintenance, manifests, world};

/// Stands in for the time that Talos takes to start its container runtime.
const RUNTIME_START_TIME: Duration = Duration::from_secs(1);

type Reply<T> = Result<Response<T>, Status>;

pub struct Api(pub Arc<System>);

#[tonic::async_trait]
impl MachineService for Api {
    async fn version(&self, _: Request<Empty>) -> Reply<VersionReplies> {
        let (release, features) = (
            Some(Release {
                tag: self.0.status().version.clone(),
            }),
            Some(Features { rbac: true }),
        );
        Ok(Response::new(VersionReplies {
            messages: vec![VersionReply {
                origin: None,
                release,
                features,
            }],
        }))
    }

    async fn service_list(&self, _: Request<Empty>) -> Reply<ServiceListReplies> {
        let services = self.0.services();
        Ok(Response::new(ServiceListReplies {
            messages: vec![ServiceListReply {
                origin: None,
                services,
            }],
        }))
    }

    async fn apply_configuration(
        &self,
        request: Request<ApplyConfigurationRequest>,
    ) -> Reply<ApplyConfigurationReplies> {
        self.blocking(|system| apply(system, &request.into_inner()))
            .await
    }

    async fn bootstrap(&self, request: Request<BootstrapRequest>) -> Reply<Acknowledgements> {
        let system = &self.0;
        system.status().bootstrap_calls += 1;
        self.wait_out(Hold::Before).await?;
        if system.began.elapsed() < RUNTIME_START_TIME {
            return Err(Status::failed_precondition("it is too early to bootstrap"));
        }
        if !system.config().is_control_plane() {
            return Err(Status::failed_precondition(
                "only a control plane can be bootstrapped",
            ));
        }
        if !etcd::data(system).is_empty() {
            return Err(Status::already_exists("etcd has data on this node"));
        }
        let recovers = request.get_ref().recover_etcd;
        if recovers && !system.host.path(etcd::SNAPSHOT).exists() {
            return Err(Status::failed_precondition("no snapshot has been sent"));
        }
        system.state().recovers = recovers;
        if !std::mem::replace(&mut system.state().is_asked_to_bootstrap, true) {
            system.status().bootstraps += 1;
            world::record(system.hostname(), NodeEvent::Bootstrapped);
        }
        self.wait_out(Hold::After).await?;
        Ok(Response::new(acknowledged()))
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<BoxStream<FileInfo>> {
        if request.get_ref().root.trim_end_matches('/') != "/var/lib/etcd" {
            return Err(Status::unimplemented(
                "the stand-in lists /var/lib/etcd alone",
            ));
        }
        if !self.0.config().is_control_plane() {
            return Err(Status::unknown(
                "lstat /var/lib/etcd: no such file or directory",
            ));
        }
        let names = [".".into()].into_iter().chain(etcd::data(&self.0));
        Ok(stream(
            names
                .map(|relative_name| FileInfo {
                    error: String::new(),
                    relative_name,
                })
                .collect(),
        ))
    }

    async fn etcd_member_list(
        &self,
        request: Request<EtcdMemberListRequest>,
    ) -> Reply<EtcdMemberListReplies> {
        self.blocking(move |system| {
            let mut members = own_etcd(system)?.members(system.host.address);
            if !request.get_ref().query_local {
                members = members
                    .or_else(|why| etcd::Client::of(system).members_by_endpoint().ok_or(why));
            }
            let members = members.map_err(Status::unknown)?;
            Ok(EtcdMemberListReplies {
                messages: vec![EtcdMemberListReply {
                    origin: None,
                    members,
                }],
            })
        })
        .await
    }

    async fn etcd_status(&self, _: Request<Empty>) -> Reply<EtcdStatusReplies> {
        self.blocking(|system| {
            let (status, _) = own_etcd(system)?
                .status(system.host.address)
                .map_err(Status::unknown)?;
            Ok(EtcdStatusReplies {
                messages: vec![EtcdStatusReply {
                    origin: None,
                    member_status: Some(status),
                }],
            })
        })
        .await
    }

    async fn etcd_forfeit_leadership(&self, _: Request<Empty>) -> Reply<Acknowledgements> {
        self.blocking(|system| {
            own_etcd(system)?
                .forfeit_leadership()
                .map(|()| acknowledged())
                .map_err(Status::unknown)
        })
        .await
    }

    async fn etcd_leave_cluster(&self, _: Request<Empty>) -> Reply<Acknowledgements> {
        self.blocking(|system| {
            etcd::leave(system)
                .map(|()| acknowledged())
                .map_err(Status::unknown)
        })
        .await
    }

    async fn etcd_remove_member_by_id(
        &self,
        request: Request<RemoveMemberRequest>,
    ) -> Reply<Acknowledgements> {
        self.blocking(move |system| {
            match own_etcd(system)?.remove(system.host.address, request.get_ref().member_id) {
                Err(why) if why.contains("member not found") => Err(Status::not_found(why)),
                other => other.map(|()| acknowledged()).map_err(Status::unknown),
            }
        })
        .await
    }

    async fn etcd_snapshot(&self, _: Request<Empty>) -> Reply<BoxStream<Data>> {
        let pieces = self
            .blocking(|system| own_etcd(system)?.snapshot().map_err(Status::unknown))
            .await?
            .into_inner();
        Ok(stream(
            pieces.into_iter().map(|bytes| Data { bytes }).collect(),
        ))
    }

    async fn etcd_recover(&self, request: Request<Streaming<Data>>) -> Reply<Acknowledgements> {
        let (mut pieces, mut snapshot) = (request.into_inner(), Vec::new());
        while let Some(piece) = pieces.message().await? {
            snapshot.extend(piece.bytes);
        }
        self.0.write(etcd::SNAPSHOT, snapshot);
        Ok(Response::new(acknowledged()))
    }

    async fn reset(&self, _: Request<Empty>) -> Reply<Acknowledgements> {
        self.0.reboot_soon(Ending::Reset);
        Ok(Response::new(acknowledged()))
    }

    async fn reboot(&self, _: Request<Empty>) -> Reply<Acknowledgements> {
        self.0.reboot_soon(Ending::Reboot);
        Ok(Response::new(acknowledged()))
    }

    async fn upgrade(&self, request: Request<UpgradeRequest>) -> Reply<Acknowledgements> {
        let UpgradeRequest {
            image,
            stage,
            force,
        } = request.into_inner();
        self.blocking(move |system| {
            images::pull(system, &image, 10).map_err(Status::unknown)?;
            if system.config().is_control_plane() && !force {
                let check = etcd::Client::of(system).can_spare_a_member();
                check.map_err(|why| {
                    Status::unknown(format!("etcd is not fit for an upgrade: {why}"))
                })?;
            }
            refuse_while_rebooting(system)?;
            world::record(system.hostname(), NodeEvent::Upgraded);
            // A control plane drains itself through its own API server, and gives the upgrade up if that is down.
            let lacks_api = world::is_real()
                && system.config().is_control_plane()
                && system.state().api_server.is_none();
            system.reboot_soon(if lacks_api && !stage {
                Ending::Reboot
            } else {
                Ending::Upgraded(image)
            });
            Ok(acknowledged())
        })
        .await
    }
}

#[tonic::async_trait]
impl State for Api {
    async fn list(
        &self,
        request: Request<resource::ListRequest>,
    ) -> Reply<BoxStream<resource::ListReply>> {
        let resource::ListRequest { namespace, r#type } = request.into_inner();
        if (namespace.as_str(), r#type.as_str())
            != ("controlplane", "Manifests.kubernetes.talos.dev")
        {
            return Err(Status::unimplemented("the stand-in lists manifests alone"));
        }
        let reply = |(id, objects)| {
            let spec = resource::Spec {
                yaml: yaml::emit(&[Node {
                    value: Value::List(objects),
                    line: 0,
                }]),
            };
            let resource = resource::Resource {
                metadata: Some(resource::Identity { id }),
                spec: Some(spec),
            };
            resource::ListReply {
                resource: Some(resource),
            }
        };
        let all = self.blocking(move |system| {
            Ok(manifests::of(&system.config())
                .into_iter()
                .map(reply)
                .collect())
        });
        Ok(stream(all.await?.into_inner()))
    }
}

impl Api {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<System>) -> Result<T, Status> + Send + 'static,
    ) -> Reply<T> {
        let system = self.0.clone();
        tokio::task::spawn_blocking(move || work(&system))
            .await
            .unwrap()
            .map(Response::new)
    }

    /// The server drops this future when the caller goes away.
    async fn wait_out(&self, hold: Hold) -> Result<(), Status> {
        while self.0.status().holds_bootstrap == Some(hold) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        if self.0.is_over() {
            Err(Status::unavailable("the machine is going down"))
        } else {
            Ok(())
        }
    }
}

fn apply(
    system: &Arc<System>,
    request: &ApplyConfigurationRequest,
) -> Result<ApplyConfigurationReplies, Status> {
    let config = maintenance::validate(request, &system.status)?;
    if !config.is_full {
        return Err(Status::invalid_argument(
            "a configured node needs the v1alpha1 document",
        ));
    }
    refuse_while_rebooting(system)?;
    let minor = system
        .status()
        .version
        .split('.')
        .nth(1)
        .and_then(|minor| minor.parse().ok())
        .unwrap_or(0);
    let reboots = minor <= 13 && system.config().needs_reboot_for(&config);
    if !request.dry_run {
        system.status().config = Some(config.clone());
        world::record(
            config.hostname.clone().unwrap_or(system.hostname()),
            NodeEvent::Applied,
        );
        if reboots {
            system.reboot_soon(Ending::Reboot)
        } else {
            system.change_config(config)
        }
    }
    let mode = if reboots {
        ApplyMode::Reboot
    } else {
        ApplyMode::NoReboot
    };
    let reply = ApplyConfigurationReply {
        mode: mode.into(),
        mode_details: format!("Mode {mode:?}"),
        warnings: vec![],
    };
    Ok(ApplyConfigurationReplies {
        messages: vec![reply],
    })
}

fn refuse_while_rebooting(system: &System) -> Result<(), Status> {
    let is_rebooting = system.state().is_rebooting;
    if is_rebooting || system.is_over() {
        Err(Status::failed_precondition("the node is rebooting"))
    } else {
        Ok(())
    }
}

fn own_etcd(system: &System) -> Result<etcd::Client<'_>, Status> {
    let refusal = || Status::unimplemented("only a control plane has etcd");
    system
        .config()
        .is_control_plane()
        .then(|| etcd::Client::of(system))
        .ok_or_else(refusal)
}

fn acknowledged() -> Acknowledgements {
    Acknowledgements {
        messages: vec![Acknowledgement::default()],
    }
}

fn stream<T: Send + 'static>(items: Vec<T>) -> Response<BoxStream<T>> {
    Response::new(Box::pin(tokio_stream::iter(items.into_iter().map(Ok))))
}
