//! A cluster's egress policy: what its file says, with this release's presets spelt out.

use postern_policy::presets::{self, Context, Place, Preset};
use postern_policy::{Egress, Endpoint, ImageRule, Repository, Rule};

use crate::{Cluster, Role};

/// The presets that the `talos` preset included before there was a mirror.
const FORMER_REGISTRIES: [&str; 3] = ["registry.k8s.io", "ghcr.io", "gcr.io"];

impl Cluster {
    pub fn policy(&self) -> Egress {
        let of_presets = self
            .presets()
            .flat_map(|preset| preset.rules(self.preset_context()).unwrap_or_default());
        let all = self.egress.allow.iter().cloned().chain(of_presets);
        let (scoped_rules, rules) = all.partition(Rule::is_scoped);
        let own_images = self.egress.images.iter().flatten().cloned();
        let endpoint = self.talos.as_ref().and_then(|talos| {
            Some(Endpoint {
                name: talos.endpoint_host.parse().ok()?,
                addresses: talos.endpoint_addresses.clone(),
            })
        });
        Egress {
            mode: self.egress.mode,
            rules,
            scoped_rules,
            images: own_images
                .chain(self.preset_images())
                .chain(self.installer_rule())
                .collect(),
            nodes: self.network.nodes.clone(),
            direct: self.network.direct.clone(),
            endpoint,
            subnets: self
                .talos
                .iter()
                .flat_map(|talos| talos.subnets.clone())
                .collect(),
            off_limits: Vec::new(),
        }
    }

    /// What a Talos node needs while its config does not name the mirror.
    pub fn rules_without_the_mirror(&self) -> Vec<Rule> {
        let rules = self
            .former_registries()
            .flat_map(|preset| preset.rules(self.preset_context()).unwrap_or_default());
        rules
            .map(|rule| Rule {
                preset: Some(presets::TALOS.into()),
                ..rule
            })
            .collect()
    }

    /// The names of the secrets that the policy needs.
    pub fn logins(&self) -> impl Iterator<Item = &str> {
        self.egress
            .images
            .iter()
            .flatten()
            .filter_map(|rule| rule.login.as_deref())
    }

    pub fn preset_context(&self) -> Context<'_> {
        Context {
            talos_minor: self.talos.as_ref().map(|talos| talos.version.minor),
            off_cloud: self
                .pools
                .iter()
                .any(|pool| pool.role != Role::Host && pool.group.is_none()),
            cloud: self.cloud.as_ref().map(|it| Place {
                cloud: it.provider.facts().key,
                account: &it.account,
                region: &it.region,
            }),
        }
    }

    pub(crate) fn has_talos_preset(&self) -> bool {
        self.egress
            .presets
            .iter()
            .any(|name| name == presets::TALOS)
    }

    /// A file from before the mirror keeps its registries until it is applied again, since its pods may pull with logins.
    pub(crate) fn presets(&self) -> impl Iterator<Item = &'static Preset> {
        let named = &self.egress.presets;
        let kept = self
            .former_registries()
            .filter(|preset| self.egress.images.is_none() && !named.contains(&preset.name));
        named
            .iter()
            .filter_map(|name| presets::named(name))
            .chain(kept)
    }

    fn preset_images(&self) -> impl Iterator<Item = ImageRule> {
        self.presets().flat_map(|preset| {
            preset.images.iter().map(|pattern| ImageRule {
                preset: Some(preset.name.clone()),
                ..ImageRule::new(pattern.clone())
            })
        })
    }

    /// The `talos` preset also covers `installImage`.
    fn installer_rule(&self) -> Option<ImageRule> {
        let talos = self.talos.as_ref().filter(|_| self.has_talos_preset())?;
        let installer = Repository::of_image(talos.install_image.as_ref()?).ok()?;
        Some(ImageRule {
            preset: Some(presets::TALOS.into()),
            gives_way: true,
            ..ImageRule::new(installer)
        })
    }

    /// Only Talos 1.11 had its etcd from gcr.io.
    fn former_registries(&self) -> impl Iterator<Item = &'static Preset> {
        let count = match &self.talos {
            Some(talos) if self.has_talos_preset() => 2 + usize::from(talos.version.minor <= 11),
            _ => 0,
        };
        FORMER_REGISTRIES
            .into_iter()
            .take(count)
            .filter_map(presets::named)
    }
}
