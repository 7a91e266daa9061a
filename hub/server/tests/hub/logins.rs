//! Single sign-on and CI jobs' tokens: what is refused, and how long a session outlives its grounds.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{EncodingKey, Header};
use postern_hub::{LoginSettings, SsoSettings};
use postern_os::clock::now;
use postern_proto::v1::login_service_client::LoginServiceClient;
use postern_proto::{connect, v1};
use serde_json::{Value, json};
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use crate::harness::{CLIENT_ID, CLUSTER, FakeProvider, TestHub, wait_for};

const JOB: &str = "repo:acme/infra:pull_request";

struct Team {
    hub: TestHub,
    provider: FakeProvider,
    ci: FakeProvider,
}

impl Team {
    /// `dev` is in the group `ops`, which operates `prod`.
    async fn start() -> Self {
        let (provider, ci) = (FakeProvider::start().await, FakeProvider::start().await);
        let sso = SsoSettings {
            issuer: provider.url.clone(),
            client_id: CLIENT_ID.into(),
            client_secret_file: None,
            groups_claim: "groups".into(),
        };
        let logins = LoginSettings {
            sso: Some(sso),
            ci_issuers: vec![ci.url.clone()],
        };
        let hub = TestHub::start_with(|settings| settings.logins = logins).await;
        hub.apply(CLUSTER).await;
        provider.add("dev", "Dev@example.com", &["ops"]);
        let team = Self { hub, provider, ci };
        team.grant("operator", Some("ops"), None).await;
        team
    }

    async fn grant(
        &self,
        role: &str,
        group: Option<&str>,
        subject: Option<&str>,
    ) -> v1::RoleBinding {
        let binding = v1::RoleBinding {
            role: role.into(),
            cluster: Some("prod".into()),
            group: group.map(Into::into),
            subject: subject.map(Into::into),
            ..Default::default()
        };
        self.hub
            .admin()
            .grant_role(binding)
            .await
            .unwrap()
            .into_inner()
    }

    async fn stranger(&self) -> LoginServiceClient<Channel> {
        // The hub takes ten calls a second from an address.
        tokio::time::sleep(Duration::from_millis(110)).await;
        LoginServiceClient::new(
            connect(&self.hub.operator_address, self.hub.pin)
                .await
                .unwrap(),
        )
    }

    async fn begin(&self, subject: &str) -> Result<v1::FinishLoginRequest, Status> {
        let challenge = self
            .stranger()
            .await
            .begin_login(v1::BeginLoginRequest::default())
            .await?
            .into_inner();
        Ok(v1::FinishLoginRequest {
            callback: self.provider.authorize(&challenge.url, subject),
            attempt: challenge.attempt,
        })
    }

    async fn finish(&self, request: v1::FinishLoginRequest) -> Result<String, Status> {
        Ok(self
            .stranger()
            .await
            .finish_login(request)
            .await?
            .into_inner()
            .session
            .unwrap()
            .token)
    }

    async fn sign_in(&self, subject: &str) -> Result<String, Status> {
        self.finish(self.begin(subject).await?).await
    }

    async fn exchange(&self, id_token: String) -> Result<String, Status> {
        let request = v1::ExchangeIdTokenRequest { id_token };
        Ok(self
            .stranger()
            .await
            .exchange_id_token(request)
            .await?
            .into_inner()
            .token)
    }

    async fn follow_flows(&self, token: &str) -> Streaming<v1::ListFlowsReply> {
        let request = v1::ListFlowsRequest {
            follow: true,
            ..Default::default()
        };
        self.hub
            .client(token)
            .await
            .list_flows(request)
            .await
            .unwrap()
            .into_inner()
    }

    async fn wait_until_refused(&self, token: &str, why: &str) {
        wait_for(async || match self.hub.whoami(token).await {
            Err(status) if status.message().contains(why) => Ok(()),
            other => Err(other),
        })
        .await;
    }
}

async fn assert_is_cut(mut stream: Streaming<v1::ListFlowsReply>) {
    let ending = tokio::time::timeout(Duration::from_secs(120), stream.message()).await;
    assert!(matches!(ending, Ok(Err(_))), "{ending:?}");
}

fn with(mut claims: Value, name: &str, value: &Value) -> Value {
    claims[name] = value.clone();
    claims
        .as_object_mut()
        .unwrap()
        .retain(|_, value| !value.is_null());
    claims
}

fn unsigned(claims: Value) -> String {
    let [header, claims] =
        [json!({"alg": "none"}), claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string()));
    format!("{header}.{claims}.")
}

#[tokio::test(flavor = "multi_thread")]
async fn each_wrong_answer_of_a_provider_is_refused_for_its_own_reason() {
    let team = Team::start().await;
    let key = team.provider.directory().key.clone();
    let refused_with = async |forger: Box<dyn Fn(Value) -> String + Send>, why: &str| {
        team.provider.directory().forger = Some(forger);
        team.hub
            .assert_refused(team.sign_in("dev").await, why)
            .await;
    };
    for (name, value, why) in [
        (
            "iss",
            json!("https://other.example"),
            "is not from the issuer",
        ),
        ("aud", json!("other"), "is not for the audience postern"),
        ("aud", Value::Null, "has no `aud`"),
        ("azp", json!("other"), "was given to another client"),
        ("nonce", json!("other"), "another sign-in's nonce"),
        ("nonce", Value::Null, "another sign-in's nonce"),
        ("exp", json!(now() - 120), "has expired"),
        ("email_verified", json!(false), "has not verified the email"),
        ("email_verified", Value::Null, "has not verified the email"),
        ("email", json!("dev\u{1b}@example.com"), "not plain text"),
        (
            "groups",
            json!(["sales"]),
            "has no role, nor has any of the groups sales",
        ),
    ] {
        let key = key.clone();
        refused_with(
            Box::new(move |claims| key.sign(&with(claims, name, &value))),
            why,
        )
        .await;
    }
    let impostor = key.impostor();
    refused_with(
        Box::new(move |claims| impostor.sign(&claims)),
        "has a wrong signature",
    )
    .await;
    refused_with(Box::new(unsigned), "not a JWT with a public-key signature").await;
    let by_a_shared_secret = |claims| {
        jsonwebtoken::encode(
            &Header::default(),
            &claims,
            &EncodingKey::from_secret(&[1; 32]).unwrap(),
        )
        .unwrap()
    };
    refused_with(
        Box::new(by_a_shared_secret),
        "not a JWT with a public-key signature",
    )
    .await;
    team.provider.directory().forger = None;

    let (mine, theirs) = (
        team.begin("dev").await.unwrap(),
        team.begin("dev").await.unwrap(),
    );
    let state = mine.callback.split_once('&').unwrap().1;
    let stolen_code = theirs.callback.split_once('&').unwrap().0;
    for (callback, why) in [
        (theirs.callback.clone(), "another sign-in's state"),
        (format!("{stolen_code}&{state}"), "invalid_grant"),
        (
            format!("{}&iss=https://other.example", mine.callback),
            "from another issuer",
        ),
        (format!("error=access_denied&{state}"), "access_denied"),
    ] {
        let request = v1::FinishLoginRequest {
            callback,
            ..mine.clone()
        };
        team.hub
            .assert_refused(team.finish(request).await, why)
            .await;
    }
    let users = team
        .hub
        .admin()
        .list_users(v1::ListUsersRequest {})
        .await
        .unwrap();
    assert_eq!(users.into_inner().users.len(), 1, "no refusal makes a user");

    team.finish(mine.clone()).await.unwrap();
    team.hub
        .assert_refused(team.finish(mine).await, "invalid_grant")
        .await;
    let late = team.begin("dev").await.unwrap();
    team.hub.clock.advance(10 * 60);
    team.hub
        .assert_refused(team.finish(late).await, "over ten minutes ago")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_session_follows_the_providers_groups_and_keys_and_ends_with_its_person() {
    let team = Team::start().await;
    let Team { hub, provider, .. } = &team;
    team.grant("viewer", None, Some("dev@EXAMPLE.com")).await;
    let token = team.sign_in("dev").await.unwrap();
    let role = async || hub.whoami(&token).await.unwrap().roles[0].role.clone();
    assert_eq!(role().await, "operator");

    let stream = team.follow_flows(&token).await;
    provider.directory().rotate_key();
    provider.add("dev", "dev@example.com", &[]);
    hub.clock.advance(5 * 60);
    assert_is_cut(stream).await;
    assert_eq!(role().await, "viewer");

    let stream = team.follow_flows(&token).await;
    provider.directory().people.clear();
    hub.clock.advance(5 * 60);
    assert_is_cut(stream).await;
    team.wait_until_refused(&token, "does not know this user's token")
        .await;

    // The address is given to someone else.
    provider.add("newcomer", "dev@example.com", &["ops"]);
    let newcomer = hub
        .whoami(&team.sign_in("newcomer").await.unwrap())
        .await
        .unwrap();
    assert!(
        newcomer
            .kubernetes_name
            .starts_with("postern:sso:dev@example.com#"),
        "{newcomer:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn in_an_outage_a_session_lapses_within_15_minutes_and_comes_back_and_the_admin_goes_on() {
    let team = Team::start().await;
    let Team { hub, provider, .. } = &team;
    let token = team.sign_in("dev").await.unwrap();
    let stream = team.follow_flows(&token).await;

    provider.directory().is_down = true;
    assert_eq!(
        team.sign_in("dev").await.unwrap_err().code(),
        Code::Unavailable
    );
    hub.clock.advance(10 * 60);
    hub.whoami(&token).await.unwrap();
    hub.clock.advance(4 * 60);
    assert_is_cut(stream).await;
    team.wait_until_refused(&token, "has not renewed the session")
        .await;
    hub.apply(CLUSTER).await;

    provider.directory().is_down = false;
    hub.clock.advance(60);
    wait_for(async || hub.whoami(&token).await).await;
    hub.clock.advance(12 * 60 * 60);
    team.wait_until_refused(&token, "has ended; run `postern login`")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_gets_an_hour_by_its_issuer_audience_and_subject() {
    let team = Team::start().await;
    let Team { hub, provider, ci } = &team;
    let binding = team.grant("planner", None, Some(JOB)).await;
    assert_eq!(binding.issuer(), ci.url);
    let claims = json!({"iss": ci.url, "aud": hub.pin.to_string(), "sub": JOB, "exp": now() + 300, "groups": ["ops"]});
    let [key, other_key] = [ci, provider].map(|it| it.directory().key.clone());
    for (token, why) in [
        (
            key.sign(&with(claims.clone(), "aud", &json!("sts.amazonaws.com"))),
            "is not for the audience sha256:",
        ),
        (
            key.sign(&with(
                claims.clone(),
                "sub",
                &json!("repo:evil/infra:pull_request"),
            )),
            "repo:evil/infra:pull_request has no role",
        ),
        (
            key.sign(&with(claims.clone(), "exp", &json!(now() - 120))),
            "has expired",
        ),
        (
            other_key.sign(&claims),
            "a key that its issuer does not publish",
        ),
        (
            other_key.sign(&with(claims.clone(), "iss", &json!(provider.url))),
            "takes no ID token of the issuer",
        ),
        (
            unsigned(claims.clone()),
            "not a JWT with a public-key signature",
        ),
        ("hunter2".into(), "not an ID token"),
    ] {
        hub.assert_refused(team.exchange(token).await, why).await;
    }

    let [first, second, third] = [(); 3].map(|()| team.exchange(key.sign(&claims)));
    let (first, second, third) = (
        first.await.unwrap(),
        second.await.unwrap(),
        third.await.unwrap(),
    );
    let caller = hub.whoami(&first).await.unwrap();
    assert_eq!(
        (&*caller.name, &*caller.roles[0].role),
        (&*format!("ci:{JOB}"), "planner")
    );
    hub.client(&first)
        .await
        .logout(v1::LogoutRequest {})
        .await
        .unwrap();
    team.wait_until_refused(&first, "does not know this user's token")
        .await;

    let stream = team.follow_flows(&second).await;
    hub.admin()
        .revoke_role(v1::RevokeRoleRequest { id: binding.id })
        .await
        .unwrap();
    assert_is_cut(stream).await;
    team.wait_until_refused(&second, "no longer has a role")
        .await;
    hub.clock.advance(60 * 60);
    team.wait_until_refused(&third, "has ended").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn revoking_a_person_takes_their_own_roles_and_tells_of_their_groups() {
    let team = Team::start().await;
    team.grant("admin", None, Some("dev@example.com")).await;
    let token = team.sign_in("dev").await.unwrap();
    let request = v1::RevokeUserRequest {
        name: "sso:dev@example.com".into(),
    };
    let revoked = team
        .hub
        .admin()
        .revoke_user(request)
        .await
        .unwrap()
        .into_inner();
    assert_eq!(revoked.roles[0].role, "operator");
    team.wait_until_refused(&token, "does not know this user's token")
        .await;
    let again = team
        .hub
        .whoami(&team.sign_in("dev").await.unwrap())
        .await
        .unwrap();
    assert_eq!(again.roles[0].role, "operator");
}

#[tokio::test(flavor = "multi_thread")]
async fn someone_who_is_given_a_former_colleagues_address_gets_none_of_their_roles() {
    let team = Team::start().await;
    team.grant("admin", None, Some("dev@example.com")).await;
    team.sign_in("dev").await.unwrap();
    team.provider.add("newcomer", "dev@example.com", &[]);
    for _ in 0..2 {
        let refusal = team.sign_in("newcomer").await.unwrap_err();
        assert!(refusal.message().contains("has no role"), "{refusal}");
    }
}
