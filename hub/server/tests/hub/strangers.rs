//! The limits on a caller that has not shown who it is.

use std::net::Ipv4Addr;

use futures_util::future::join_all;
use postern_proto::v1;
use tonic::{Code, Status};

use crate::harness::{Caller, TestHub, wait_for};

/// Makes bursts of calls until one is over a limit, and returns that refusal.
async fn flood<T>(call: impl AsyncFn() -> Result<T, Status>) -> Result<(), Status> {
    let is_over_a_limit = |refusal: &Status| refusal.code() == Code::ResourceExhausted;
    let burst = async || {
        let outcomes = join_all((0..300).map(|_| call())).await;
        outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(is_over_a_limit)
            .ok_or("no call was over a limit")
    };
    Err(wait_for(burst).await)
}

#[tokio::test(flavor = "multi_thread")]
async fn one_address_is_held_to_a_rate_and_another_is_not_held_up() {
    let hub = TestHub::start().await;
    let busy = Caller::at(&hub, Ipv4Addr::new(127, 0, 0, 2)).await.client;
    let enrolments = flood(async || busy.clone().enrol(v1::EnrolRequest::default()).await).await;
    hub.assert_refused(
        enrolments,
        "over the limit of 10 enrolment attempts a second",
    )
    .await;

    let challenges = flood(async || {
        busy.clone()
            .challenge(v1::ChallengeRequest::default())
            .await
    })
    .await;
    let mut quiet = Caller::at(&hub, Ipv4Addr::new(127, 0, 0, 3)).await.client;
    quiet
        .challenge(v1::ChallengeRequest::default())
        .await
        .unwrap();
    hub.assert_refused(challenges, "over the limit of 100 challenges a second")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_is_held_to_a_size_and_a_call_to_a_time() {
    let hub = TestHub::start().await;
    let mut client = Caller::at(&hub, Ipv4Addr::LOCALHOST).await.client;
    let large = client
        .enrol(v1::EnrolRequest {
            hostname: "x".repeat(65 << 10),
            ..Default::default()
        })
        .await;
    assert!(
        large
            .unwrap_err()
            .message()
            .contains("the limit is: 65536 bytes")
    );
    hub.assert_refused(
        client.attend(tokio_stream::pending()).await,
        "over the limit of 10 s",
    )
    .await;
}
