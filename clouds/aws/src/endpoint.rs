//! Where each service answers in a region.

use aws_config::SdkConfig;
use http::Uri;
use postern_cloud::aws_partition;

#[derive(Clone, Copy)]
pub enum Service {
    AutoScaling,
    Ec2,
    Iam,
    Quotas,
    SecretsManager,
    Sts,
}

pub struct Endpoint {
    pub url: Uri,
    pub signing_region: String,
}

impl Service {
    /// In host names, signatures and IAM's actions.
    pub fn name(self) -> &'static str {
        match self {
            Self::AutoScaling => "autoscaling",
            Self::Ec2 => "ec2",
            Self::Iam => "iam",
            Self::Quotas => "servicequotas",
            Self::SecretsManager => "secretsmanager",
            Self::Sts => "sts",
        }
    }

    /// What stands before an action's name in the JSON protocol.
    pub fn target_prefix(self) -> &'static str {
        match self {
            Self::Quotas => "ServiceQuotasV20190624",
            other => other.name(),
        }
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::AutoScaling => "2011-01-01",
            Self::Ec2 => "2016-11-15",
            Self::Iam => "2010-05-08",
            Self::Quotas => "2019-06-24",
            Self::SecretsManager => "2017-10-17",
            Self::Sts => "2011-06-15",
        }
    }

    /// The variable with which every AWS tool can be given another endpoint for it.
    fn variable(self) -> &'static str {
        match self {
            Self::AutoScaling => "AWS_ENDPOINT_URL_AUTO_SCALING",
            Self::Ec2 => "AWS_ENDPOINT_URL_EC2",
            Self::Iam => "AWS_ENDPOINT_URL_IAM",
            Self::Quotas => "AWS_ENDPOINT_URL_SERVICE_QUOTAS",
            Self::SecretsManager => "AWS_ENDPOINT_URL_SECRETS_MANAGER",
            Self::Sts => "AWS_ENDPOINT_URL_STS",
        }
    }

    /// Its usual host, and the region that calls to it are signed for. IAM has one host for a whole partition.
    fn host_in(self, region: &str) -> (String, &str) {
        let name = self.name();
        match (self, aws_partition(region)) {
            (Self::Iam, "aws") => ("iam.amazonaws.com".into(), "us-east-1"),
            (Self::Iam, "aws-cn") => ("iam.cn-north-1.amazonaws.com.cn".into(), "cn-north-1"),
            (Self::Iam, "aws-us-gov") => ("iam.us-gov.amazonaws.com".into(), "us-gov-west-1"),
            (_, "aws-cn") => (format!("{name}.{region}.amazonaws.com.cn"), region),
            (_, "aws-eusc") => (format!("{name}.{region}.amazonaws.eu"), region),
            _ => (format!("{name}.{region}.amazonaws.com"), region),
        }
    }
}

impl Endpoint {
    pub fn of(service: Service, config: &SdkConfig) -> Result<Self, String> {
        let (host, signing_region) =
            service.host_in(config.region().ok_or("no region is set")?.as_ref());
        let variable = service.variable();
        let url = match std::env::var(variable)
            .ok()
            .or(config.endpoint_url().map(str::to_owned))
        {
            Some(url) => format!("{}/", url.trim_end_matches('/')),
            None if config.use_fips() == Some(true) => {
                return Err(format!("name the FIPS endpoint in {variable}"));
            }
            None => format!("https://{host}/"),
        };
        let parsed = url.parse().ok().filter(|url: &Uri| url.scheme().is_some());
        let url = parsed
            .ok_or_else(|| format!("the endpoint for {}, {url:?}, is not a URL", service.name()))?;
        Ok(Self {
            url,
            signing_region: signing_region.into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_own_hosts_and_iam_has_one_for_all_regions() {
        for (service, region, host, signing_region) in [
            (
                Service::Ec2,
                "eu-west-1",
                "ec2.eu-west-1.amazonaws.com",
                "eu-west-1",
            ),
            (
                Service::AutoScaling,
                "cn-northwest-1",
                "autoscaling.cn-northwest-1.amazonaws.com.cn",
                "cn-northwest-1",
            ),
            (
                Service::Sts,
                "eusc-de-east-1",
                "sts.eusc-de-east-1.amazonaws.eu",
                "eusc-de-east-1",
            ),
            (Service::Iam, "eu-west-1", "iam.amazonaws.com", "us-east-1"),
            (
                Service::Iam,
                "us-gov-east-1",
                "iam.us-gov.amazonaws.com",
                "us-gov-west-1",
            ),
        ] {
            assert_eq!(service.host_in(region), (host.into(), signing_region));
        }
    }
}
