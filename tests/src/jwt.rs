//! PyJWT, which verifies a token as a cloud would: by its issuer's two documents alone.

use std::process::Command;

use crate::{DIR, Output, sandbox};

const SCRIPT: &str = "import json, jwt, sys
audience, token, folder = sys.argv[1:]
issuer = jwt.decode(token, options={'verify_signature': False})['iss']
fetch = lambda url: json.load(open(url.replace(issuer, folder)))
discovery = fetch(issuer + '/.well-known/openid-configuration')
key = jwt.PyJWKSet.from_dict(fetch(discovery['jwks_uri']))[jwt.get_unverified_header(token)['kid']]
algorithms = discovery['id_token_signing_alg_values_supported']
print(jwt.decode(token, key, algorithms, audience=audience, issuer=discovery['issuer'])['sub'])";

/// Prints the subject of a token for STS. `folder` has what is published at the token's issuer. It needs moto.
pub fn verify(token: &str, folder: &str) -> Output {
    verify_for("sts.amazonaws.com", token, folder)
}

pub fn verify_for(audience: &str, token: &str, folder: &str) -> Output {
    let moto = sandbox::find_program("moto_server")
        .unwrap()
        .canonicalize()
        .unwrap();
    let mut python = Command::new(moto.with_file_name("python"));
    Output::of(
        python
            .args(["-c", SCRIPT, audience, token, folder])
            .current_dir(DIR),
    )
}
