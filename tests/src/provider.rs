//! oidc-provider, a certified OpenID provider that we did not write. Only its settings and its people are ours.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::browser::Browser;
use crate::{DIR, HUB, Output, Process};

pub const PROGRAM: &str = "oidc-provider";
pub const ISSUER: &str = "https://10.10.0.1:9443";
const CLIENT_SECRET: &str = "a secret: with+signs";

/// Its tokens last 30 s. It has a new key at each start, with which `/job` also signs tokens as a CI system would.
const SCRIPT: &str = r#"
const { Provider } = require("oidc-provider"), { SignJWT } = require("jose")
const [issuer, secret, console_url] = process.argv.slice(1)
const { privateKey } = require("node:crypto").generateKeyPairSync("rsa", { modulusLength: 2048 })
const kid = String(process.pid)
const provider = new Provider(issuer, {
  clients: [{
    client_id: "postern", client_secret: secret,
    redirect_uris: ["http://127.0.0.1:8444/sso/callback", console_url + "/sso/callback"],
    grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
  }],
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid }] },
  claims: { openid: ["sub"], email: ["email", "email_verified"], groups: ["groups"] },
  features: { deviceFlow: { enabled: true } },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  ttl: { AccessToken: 30, IdToken: 30 },
  findAccount(_, sub) {
    const person = JSON.parse(fs.readFileSync("people.json"))[sub]
    return person && { accountId: sub, claims: () => ({ sub, ...person }) }
  },
})
provider.use(async (context, next) => {
  if (context.path !== "/job") return next()
  context.body = await new SignJWT({ ...context.query, iss: issuer })
    .setProtectedHeader({ alg: "RS256", kid }).setExpirationTime("5m").sign(privateKey)
})
const tls = { cert: fs.readFileSync("cert.pem"), key: fs.readFileSync("key.pem") }
https.createServer(tls, provider.callback()).listen(9443, () => console.log("it listens"))
"#;

pub struct Provider(pub Process);

impl Provider {
    /// `people` has the claims of each `sub`.
    pub fn start(people: &Value) -> Self {
        fs::create_dir(path("")).unwrap();
        let own =
            rcgen::generate_simple_self_signed(["10.10.0.1".into(), HUB.to_string()]).unwrap();
        fs::write(path("cert.pem"), own.cert.pem()).unwrap();
        fs::write(path("key.pem"), own.signing_key.serialize_pem()).unwrap();
        fs::write(path("secret"), format!("{CLIENT_SECRET}\r\n")).unwrap();
        let provider = Self(run());
        provider.set_people(people);
        provider
    }

    /// It forgets every grant, and has a new key.
    pub fn restart(&mut self) {
        self.0.kill();
        self.0 = run();
    }

    pub fn set_people(&self, people: &Value) {
        fs::write(path("people.new"), people.to_string()).unwrap();
        fs::rename(path("people.new"), path("people.json")).unwrap();
    }

    /// Makes a hub trust this provider, for people and for jobs, and serve browsers.
    pub fn direct(&self, hub: &mut Command) {
        hub.env("SSL_CERT_FILE", path("cert.pem"))
            .args([
                "--sso-issuer",
                ISSUER,
                "--sso-client-id",
                "postern",
                "--ci-issuer",
                ISSUER,
            ])
            .args(["--sso-client-secret-file", &path("secret")])
            .args([
                "--tls-cert",
                &path("cert.pem"),
                "--tls-key",
                &path("key.pem"),
            ]);
    }

    pub fn job_token(&self, subject: &str, audience: &str) -> String {
        let url = format!("{ISSUER}/job?sub={subject}&aud={audience}");
        Output::of(Command::new("curl").args(["--silent", "--cacert", &path("cert.pem"), &url]))
            .ok()
    }
}

/// Fills in the provider's own two pages.
pub fn sign_in(browser: &Browser, subject: &str) {
    browser.type_into("input[name=login]", subject);
    browser.type_into("input[name=password]", "any\n");
    browser.click("input[value=consent] ~ button");
}

fn run() -> Process {
    let mut command = Command::new(PROGRAM);
    command
        .args([
            SCRIPT,
            ISSUER,
            CLIENT_SECRET,
            &format!("https://{HUB}:8443"),
        ])
        .current_dir(path(""));
    let log = path(&format!("{}.log", postern_os::random::new_id()));
    let process = Process::start(&mut command, log.into());
    process.wait_for_log("it listens");
    process
}

fn path(name: &str) -> String {
    format!("{DIR}/provider/{name}")
}
