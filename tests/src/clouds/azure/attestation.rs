//! Attested documents in the shape of Azure's, under a root of the lab's own.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_proto::enrolment::azure_nonce;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, CustomExtension, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, SigningKey,
};
use serde_json::json;
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

use super::SUBSCRIPTION;
use crate::clouds::Machine;
use crate::clouds::gcp::identity::new_rsa_key;
use crate::clouds::request::{Answer, Request};

pub const ROOT_FILE: &str = "/run/lab/azure-root.pem";
pub const ISSUER_URL: &str = "https://www.microsoft.com/pkiops/certs/Lab%20TLS%20CA%2001.crt";
const PKCS: [u64; 5] = [1, 2, 840, 113_549, 1];

type Authority = CertifiedIssuer<'static, KeyPair>;

static ROOT: LazyLock<Authority> = LazyLock::new(|| {
    CertifiedIssuer::self_signed(authority("Lab Root"), KeyPair::generate().unwrap()).unwrap()
});
static ISSUER: LazyLock<Authority> = LazyLock::new(|| {
    CertifiedIssuer::signed_by(
        authority("Lab TLS CA 01"),
        KeyPair::generate().unwrap(),
        &*ROOT,
    )
    .unwrap()
});
static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::from_pem(&new_rsa_key()).unwrap());

#[derive(Clone, Copy)]
pub enum Signer {
    Azure,
    /// It has the right name, from a CA that only has the same name as Azure's.
    AnotherChain,
    /// A customer of the same CA.
    AnotherName,
    Expired,
    /// Azure's certificate comes first in the envelope, and a stranger's key signs.
    BehindAzures,
}

pub(super) fn write_root() {
    std::fs::write(ROOT_FILE, ROOT.pem()).unwrap();
}

pub(super) fn issuer(request: &Request) -> Answer {
    match ISSUER_URL.ends_with(&request.path) {
        true => Answer::bytes(ISSUER.der().to_vec()),
        false => Answer::status(404),
    }
}

/// What the machine's agent would get for `binding`, in base64.
pub fn document(machine: &Machine, binding: &str, signer: Signer) -> String {
    with_nonce(machine, &azure_nonce(binding), signer)
}

pub(super) fn with_nonce(machine: &Machine, nonce: &str, signer: Signer) -> String {
    let subscription = if machine.is_ours {
        SUBSCRIPTION
    } else {
        "99999999-2222-3333-4444-555555555555"
    };
    let content = json!({"licenseType": "", "nonce": nonce, "subscriptionId": subscription, "vmId": machine.id}).to_string();
    let name = "westeurope.metadata.azure.com";
    let stranger = || {
        CertifiedIssuer::self_signed(authority("Lab TLS CA 01"), KeyPair::generate().unwrap())
            .unwrap()
    };
    let strangers_key;
    let (key, bag) = match signer {
        Signer::Azure => (&*KEY, vec![leaf(name, 2999, &KEY, &ISSUER)]),
        Signer::AnotherChain => (&*KEY, vec![leaf(name, 2999, &KEY, &stranger())]),
        Signer::AnotherName => (
            &*KEY,
            vec![leaf("notmetadata.azure.com", 2999, &KEY, &ISSUER)],
        ),
        Signer::Expired => (&*KEY, vec![leaf(name, 2020, &KEY, &ISSUER)]),
        Signer::BehindAzures => {
            strangers_key = KeyPair::from_pem(&new_rsa_key()).unwrap();
            (
                &strangers_key,
                vec![
                    leaf(name, 2999, &KEY, &ISSUER),
                    leaf(name, 2999, &strangers_key, &stranger()),
                ],
            )
        }
    };
    BASE64_STANDARD.encode(envelope(
        content.as_bytes(),
        &bag,
        &key.sign(content.as_bytes()).unwrap(),
    ))
}

fn authority(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn leaf(name: &str, last_year: i32, key: &KeyPair, issuer: &Authority) -> Certificate {
    const ISSUER_ACCESS: [u64; 9] = [1, 3, 6, 1, 5, 5, 7, 1, 1];
    const CA_ISSUERS: [u64; 9] = [1, 3, 6, 1, 5, 5, 7, 48, 2];
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let access = yasna::construct_der(|der| {
        der.write_sequence(|places| {
            places.next().write_sequence(|place| {
                place
                    .next()
                    .write_oid(&ObjectIdentifier::from_slice(&CA_ISSUERS));
                place.next().write_tagged_implicit(Tag::context(6), |url| {
                    url.write_ia5_string(&ISSUER_URL.replace("https", "http"))
                });
            })
        })
    });
    params
        .custom_extensions
        .push(CustomExtension::from_oid_content(&ISSUER_ACCESS, access));
    params.signed_by(key, issuer).unwrap()
}

/// SignedData with no signed attributes, whose signer is the last of `bag`.
fn envelope(content: &[u8], bag: &[Certificate], signature: &[u8]) -> Vec<u8> {
    let oid = |der: DERWriter, ending: [u64; 2]| {
        der.write_oid(&ObjectIdentifier::new([&PKCS[..], &ending].concat()))
    };
    let algorithm = |der: DERWriter, ending| {
        der.write_sequence(|fields| {
            oid(fields.next(), ending);
            fields.next().write_null();
        })
    };
    // Azure gives sha256WithRSAEncryption where a digest belongs.
    let digest = |der: DERWriter| algorithm(der, [1, 11]);
    let (_, signer) = x509_parser::parse_x509_certificate(bag.last().unwrap().der()).unwrap();
    let signer_info = |der: DERWriter| {
        der.write_sequence(|fields| {
            fields.next().write_u8(1);
            fields.next().write_sequence(|id| {
                id.next().write_der(signer.issuer().as_raw());
                id.next().write_bigint_bytes(signer.raw_serial(), true);
            });
            digest(fields.next());
            algorithm(fields.next(), [1, 1]);
            fields.next().write_bytes(signature);
        })
    };
    let signed_data = |der: DERWriter| {
        der.write_sequence(|fields| {
            fields.next().write_u8(1);
            fields.next().write_set(|digests| digest(digests.next()));
            fields.next().write_sequence(|inner| {
                oid(inner.next(), [7, 1]);
                inner
                    .next()
                    .write_tagged(Tag::context(0), |der| der.write_bytes(content));
            });
            fields.next().write_tagged_implicit(Tag::context(0), |der| {
                der.write_sequence(|all| bag.iter().for_each(|it| all.next().write_der(it.der())))
            });
            fields
                .next()
                .write_set(|signers| signer_info(signers.next()));
        })
    };
    yasna::construct_der(|der| {
        der.write_sequence(|fields| {
            oid(fields.next(), [7, 2]);
            fields.next().write_tagged(Tag::context(0), signed_data);
        })
    })
}
