//! Checks Signature Version 4. It shares no code with the signers, and the real SDK's calls must pass it too.

use axum::http::HeaderMap;
use postern_os::clock::now;
use postern_os::text::time;
use ring::{digest, hmac};

use super::{REGION, SECRET_KEY};

const CLOCK_SKEW: i64 = 15 * 60;

/// The key id that signed this POST to `/`.
pub fn signer(headers: &HeaderMap, body: &str, service: &str) -> Option<String> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let fields: Vec<&str> = header("authorization")?
        .strip_prefix("AWS4-HMAC-SHA256 ")?
        .split(',')
        .map(str::trim)
        .collect();
    let field = |name: &str| {
        fields
            .iter()
            .find_map(|field| field.strip_prefix(name)?.strip_prefix('='))
    };
    let ((key_id, scope), signed, date) = (
        field("Credential")?.split_once('/')?,
        field("SignedHeaders")?,
        header("x-amz-date")?,
    );

    let stamp = |unix: i64| time(unix).replace(['-', ':'], "");
    let is_fresh =
        (stamp(now() - CLOCK_SKEW).as_str()..stamp(now() + CLOCK_SKEW).as_str()).contains(&date);
    let in_scope = scope == format!("{}/{REGION}/{service}/aws4_request", date.get(..8)?);

    let sha256 = |text: &str| hex::encode(digest::digest(&digest::SHA256, text.as_bytes()));
    let mac = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes())
            .as_ref()
            .to_vec()
    };
    let lines = signed
        .split(';')
        .map(|name| Some(format!("{name}:{}\n", header(name)?)))
        .collect::<Option<String>>()?;
    let request = format!("POST\n/\n\n{lines}\n{signed}\n{}", sha256(body));
    let key = scope
        .split('/')
        .fold(format!("AWS4{SECRET_KEY}").into_bytes(), mac);
    let expected = hex::encode(mac(
        key,
        &format!("AWS4-HMAC-SHA256\n{date}\n{scope}\n{}", sha256(&request)),
    ));
    (is_fresh && in_scope && field("Signature")? == expected).then(|| key_id.into())
}
