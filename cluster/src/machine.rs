//! The user-data of a pool, and the machine config of a node.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use postern_cloud::Provider;
use postern_os::environment::{ALL_DIRECT, HOST_STATE_DIR};
use postern_policy::{MIRROR_PORT, Mode};
use postern_talos::additions::Patched;
use postern_talos::config::{self, Instance, Machine, Shape};
use postern_talos::marks::NodeMarks;
use postern_talos::patch::Patch;
use postern_talos::yaml::{self, Node};
use postern_talos::{Secrets, Version};
use secrecy::{ExposeSecret, SecretString};

use crate::{CloudSection, Cluster, NamedNode, Pool, Role, SecretValues};

/// The most that Talos takes in maintenance mode, less room for the call around it.
const CONFIG_LIMIT: usize = (4 << 20) - 64;
pub(crate) const EXAMPLE_RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

/// How an agent finds the hub, and verifies it.
#[derive(Clone, Debug)]
pub struct HubAddress {
    /// `IP:PORT`, or several with commas.
    pub addresses: String,
    pub pin: String,
}

/// All that a node's config needs beside the cluster file.
pub struct NodeConfigInputs<'a> {
    pub name: &'a str,
    pub credential: &'a SecretString,
    pub instance: Option<Instance<'a>>,
    /// The kubelet's version, while it must stay behind the file's.
    pub kubelet: Option<&'a Version>,
    pub secrets: &'a Secrets,
    pub secret_values: &'a SecretValues,
    pub shape: Shape,
    pub hub: &'a HubAddress,
    pub resolver: Ipv4Addr,
    /// Control planes to reach the endpoint by, while its load balancer leads to none.
    pub detour: &'a [Ipv4Addr],
    /// Whether the node may be running under another name than the hub's, which a patch left it with.
    pub may_have_own_name: bool,
}

impl HubAddress {
    fn environment(&self, proof: String) -> [String; 3] {
        [
            format!("POSTERN_HUB={}", self.addresses),
            format!("POSTERN_HUB_PIN={}", self.pin),
            proof,
        ]
    }
}

impl Cluster {
    /// A partial Talos config; for a `host` pool, an environment file. With no token the node proves itself by its cloud.
    pub fn user_data(&self, pool: &Pool, hub: &HubAddress, token: Option<&str>) -> String {
        let environment = hub
            .environment(token.map_or(self.platform_variable(), |t| format!("POSTERN_TOKEN={t}")));
        match pool.role {
            Role::Host => format!(
                "{}\nPOSTERN_STATE_DIR={HOST_STATE_DIR}\n",
                environment.join("\n")
            ),
            _ => config::user_data(&[&environment[..], &[self.direct_variable()]].concat()),
        }
    }

    /// What a Talos node may reach while it has no tunnel, as a value of `POSTERN_DIRECT`.
    pub fn direct_setting(&self) -> String {
        if self.egress.mode == Mode::Bypass {
            return ALL_DIRECT.into();
        }
        with_commas(&self.direct_ranges(Role::Worker))
    }

    fn platform_variable(&self) -> String {
        format!("POSTERN_PLATFORM={}", self.provider().facts().key)
    }

    fn direct_variable(&self) -> String {
        format!("POSTERN_DIRECT={}", self.direct_setting())
    }

    pub fn machine_config(
        &self,
        pool: &Pool,
        node: &NodeConfigInputs<'_>,
    ) -> Result<SecretString, String> {
        let named = pool.node(node.name);
        let mut config = Patched::new(self.base(pool, node)?);
        // A new name would register a second Node, and strand the first one's local volumes.
        if node.may_have_own_name {
            config.let_the_name_go();
        }
        let (mut documents, _) = self.patched(pool, named, config)?;
        self.fill_secrets(&mut documents, node.secret_values)?;
        as_text(&documents, pool, named)
    }

    /// Like [`Self::example_config_of`], with `values` in the place of `${secret:NAME}`.
    pub fn trial_config(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        secrets: &Secrets,
        values: &SecretValues,
    ) -> Result<SecretString, String> {
        let mut documents = self.example_documents(pool, named, secrets, None)?;
        self.fill_secrets(&mut documents, values)?;
        as_text(&documents, pool, named)
    }

    /// The config of a made-up node of a made-up hub. Unless a `shape` is given, it is that of a new cluster.
    pub fn example_config(
        &self,
        pool: &Pool,
        secrets: &Secrets,
        shape: Option<Shape>,
    ) -> Result<SecretString, String> {
        self.example_config_of(pool, None, secrets, shape)
    }

    /// Like [`Self::example_config`], for a named node, if one is given.
    pub fn example_config_of(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        secrets: &Secrets,
        shape: Option<Shape>,
    ) -> Result<SecretString, String> {
        as_text(
            &self.example_documents(pool, named, secrets, shape)?,
            pool,
            named,
        )
    }

    pub(crate) fn example_documents(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        secrets: &Secrets,
        shape: Option<Shape>,
    ) -> Result<Vec<Node>, String> {
        let base = self.example_base(pool, named, secrets, shape)?;
        Ok(self.patched(pool, named, Patched::new(base))?.0)
    }

    /// What the hub must put on the Node of such a machine, after its patches.
    pub fn marks(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        shape: Option<Shape>,
    ) -> Result<NodeMarks, String> {
        let base = self.example_base(pool, named, &Secrets::stand_in(), shape)?;
        Ok(self.patched(pool, named, Patched::new(base))?.1)
    }

    /// Whether the machines of `pool` get their time from the server that the `talos` preset allows.
    pub(crate) fn pins_time_server(&self, pool: &Pool) -> bool {
        self.has_talos_preset() && pool.group.is_none() && self.egress.mode != Mode::Bypass
    }

    /// The last steps for a config that has had its patches.
    pub(crate) fn finish(&self, pool: &Pool, mut config: Patched) -> (Vec<Node>, NodeMarks) {
        config.pull_through_mirror(MIRROR_PORT);
        let platforms = pool.group.as_ref().and(self.provider().facts().time_source);
        if let Some(talos) = self
            .talos
            .as_ref()
            .filter(|_| self.pins_time_server(pool) || platforms.is_some())
        {
            config.pin_time_server(&talos.version, platforms);
        }
        let marks = match pool.role {
            Role::Worker => config.take_marks(),
            _ => NodeMarks::default(),
        };
        config.move_into_documents();
        (config.documents, marks)
    }

    pub(crate) fn example_base(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        secrets: &Secrets,
        shape: Option<Shape>,
    ) -> Result<Vec<Node>, String> {
        let cloud = pool.group.as_ref().and(self.cloud.as_ref());
        let [name, zone, provider_id] = match cloud {
            Some(cloud) => example_instance(cloud),
            None => [
                format!("{}-000000000000", pool.name),
                String::new(),
                String::new(),
            ],
        };
        let instance = cloud.map(|cloud| Instance {
            provider_id: &provider_id,
            region: &cloud.region,
            zone: &zone,
            machine_type: None,
        });
        let node = NodeConfigInputs {
            name: named.map_or(&name, |named| &named.name),
            credential: &"stand-in".into(),
            instance,
            kubelet: None,
            secrets,
            secret_values: &SecretValues::default(),
            shape: shape
                .or(self.talos.as_ref().map(|talos| Shape::of(&talos.version)))
                .unwrap_or(Shape::V1_12),
            hub: &HubAddress {
                addresses: "192.0.2.1:7443".into(),
                pin: format!("sha256:{}", "0".repeat(64)),
            },
            resolver: EXAMPLE_RESOLVER,
            detour: &[],
            may_have_own_name: false,
        };
        self.base(pool, &node)
    }

    /// Applies the patches, always to a fresh base: lists grow, so a patch that is applied twice is another patch.
    fn patched(
        &self,
        pool: &Pool,
        named: Option<&NamedNode>,
        mut config: Patched,
    ) -> Result<(Vec<Node>, NodeMarks), String> {
        let shared = self.talos.iter().flat_map(|talos| &talos.patches);
        for patch in shared
            .chain(&pool.patches)
            .chain(named.iter().flat_map(|named| &named.patches))
        {
            let outcome =
                yaml::parse(&patch.text).and_then(|documents| config.apply(Patch(&documents)));
            outcome.map_err(|fault| {
                format!(
                    "the patch {} does not fit {}: {}",
                    patch.name,
                    pool.title(named),
                    fault.message
                )
            })?;
        }
        Ok(self.finish(pool, config))
    }

    fn base(&self, pool: &Pool, node: &NodeConfigInputs<'_>) -> Result<Vec<Node>, String> {
        let talos = self.talos.as_ref().filter(|_| pool.role != Role::Host);
        let talos = talos.ok_or_else(|| {
            format!(
                "pool {} is a host pool, which gets no machine config",
                pool.name
            )
        })?;
        let named = pool.node(node.name);
        let mut labels = pool.labels.clone();
        labels.extend(named.iter().flat_map(|named| named.labels.clone()));
        let mut environment = node
            .hub
            .environment(format!(
                "POSTERN_CREDENTIAL={}",
                node.credential.expose_secret()
            ))
            .to_vec();
        environment.push(self.direct_variable());
        environment.push(format!(
            "POSTERN_NODES={}",
            with_commas(&self.node_ranges())
        ));
        // The platform is set so that the agent watches for a Spot notice, and keeps pods from the metadata.
        if node.instance.is_some() {
            environment.push(self.platform_variable());
        }
        let issuer = self.issuer_url(node.secrets);
        let machine = Machine {
            secrets: node.secrets,
            shape: node.shape,
            cluster_name: &self.name,
            talos: &talos.version,
            kubernetes: &talos.kubernetes,
            kubelet: node.kubelet.unwrap_or(&talos.kubernetes),
            endpoint_url: &talos.endpoint_url(),
            endpoint_host: &talos.endpoint_host,
            endpoint_addresses: &talos.endpoint_addresses,
            detour: node.detour,
            node_subnets: &self.network.nodes,
            control_plane: pool.role == Role::ControlPlane,
            hostname: node.name,
            link: pool.link(named),
            labels: &labels,
            taints: &pool.taints,
            install_image: talos.install_image.as_deref(),
            install_disk: named
                .and_then(|named| named.install_disk.as_deref())
                .or(pool.install_disk.as_deref()),
            manifests: &talos
                .manifests
                .iter()
                .map(|manifest| (&*manifest.name, &*manifest.text))
                .collect::<Vec<_>>(),
            resolver: (self.egress.mode != Mode::Bypass).then_some(node.resolver),
            instance: node.instance,
            issuer: issuer.as_deref(),
            agent_environment: &environment,
        };
        Ok(machine.documents())
    }
}

/// The name, the zone and the provider id of a made-up instance.
fn example_instance(
    CloudSection {
        provider,
        account,
        region,
        resource_group,
        ..
    }: &CloudSection,
) -> [String; 3] {
    match provider {
        Provider::Aws => [
            "i-00000000000000000".into(),
            format!("{region}a"),
            format!("aws:///{region}a/i-00000000000000000"),
        ],
        Provider::Gcp => [
            "group-0000".into(),
            format!("{region}-b"),
            format!("gce://{account}/{region}-b/group-0000"),
        ],
        Provider::Azure => {
            let group = format!(
                "/subscriptions/{account}/resourceGroups/{}",
                resource_group.as_deref().unwrap_or_default()
            );
            let machine =
                "providers/Microsoft.Compute/virtualMachineScaleSets/set/virtualMachines/0";
            [
                "set000000".into(),
                format!("{region}-1"),
                format!("azure://{group}/{machine}"),
            ]
        }
    }
}

fn with_commas(ranges: &[Ipv4Net]) -> String {
    Vec::from_iter(ranges.iter().map(ToString::to_string)).join(",")
}

pub(crate) fn as_text(
    config: &[Node],
    pool: &Pool,
    named: Option<&NamedNode>,
) -> Result<SecretString, String> {
    yaml::emit_within(config, CONFIG_LIMIT)
        .map(Into::into)
        .ok_or_else(|| {
            format!(
                "the config of {} is over the limit of 4 MiB, the most that Talos takes",
                pool.title(named)
            )
        })
}
