//! The mirror's parser: a registry is asked for exactly the repository that the policy judged, and for nothing more.
#![no_main]

use http::Method;
use postern_fuzz::{KIB, seeds, within_memory};
use postern_mirror::{Request, byte_range};
use postern_policy::{Repository, RepositoryPattern};

libfuzzer_sys::fuzz_target!(init: seeds::write("mirror", examples()), |input: &str| {
    check_target(input);
    if let Some(range) = byte_range(input, 1000) {
        assert!(range.start <= range.end && range.end <= 1000, "{range:?}");
    }
});

fn examples() -> Vec<String> {
    let digest = format!("sha256:{}", "0a".repeat(32));
    vec![
        "/v2/library/busybox/manifests/1.37?ns=docker.io".into(),
        format!("/v2/a/b-c/manifests/{digest}?a=b&ns=r.example.com%3A5000"),
        format!("/v2/192.0.2.1/a__b/blobs/{digest}"),
        "bytes=10-20".into(),
    ]
}

fn check_target(target: &str) {
    let Ok(Request::Pull(pull)) = within_memory(32 * KIB, || Request::parse(&Method::GET, target))
    else {
        return;
    };
    // The flow log's name for it leads back to the same repository, and so does the rule that a refusal names.
    assert_eq!(
        Repository::of_image(&pull.to_string()).as_ref(),
        Ok(&pull.repository)
    );
    assert!(
        pull.repository
            .to_string()
            .parse::<RepositoryPattern>()
            .unwrap()
            .matches(&pull.repository)
    );

    let text = pull.url();
    assert!(http::HeaderValue::from_str(&text).is_ok());
    // A name that looks like a number is no URL's host, or is read as the address that it stands for. The mirror
    // checks the address that it connects to.
    let Ok(url) = url::Url::parse(&text) else {
        return;
    };
    assert!(url.query().is_none() && url.fragment().is_none() && url.username().is_empty());
    assert!(
        text.ends_with(url.path())
            && url
                .path()
                .starts_with(&format!("/v2/{}/", pull.repository.path()))
    );
    assert!(
        url.domain()
            .is_none_or(|name| name == pull.repository.registry.server().0)
    );
}
