//! What an answer holds, and when it comes.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

/// `alias.good.example` leads to the apex of the zone `apex.example`, and no other name exists.
async fn aliasing() -> SocketAddr {
    upstream(|name, reply| {
        if name != "alias.good.example." {
            reply.metadata.response_code = ResponseCode::NXDomain;
            reply.add_authority(soa("good.example."));
            return Duration::ZERO;
        }
        reply.add_answer(cname(name, "apex.example."));
        match reply.queries[0].query_type {
            RecordType::SOA => reply.add_answer(soa("apex.example.")),
            RecordType::A => reply.add_answers(
                ["apex", "stranger"]
                    .map(|it| record(&format!("{it}.example."), RData::A(SERVER.into()))),
            ),
            _ => reply.add_authority(soa("apex.example.")),
        };
        Duration::ZERO
    })
    .await
}

#[tokio::test]
async fn a_chain_is_folded_for_an_address_and_is_kept_for_an_soa() {
    let bench = Bench::new(&[aliasing().await]);
    assert_eq!(
        outline(
            &bench
                .ask("alias.good.example.", RecordType::A)
                .await
                .answers
        ),
        ["alias.good.example. A"]
    );
    let reply = bench.ask("alias.good.example.", RecordType::SOA).await;
    assert_eq!(
        outline(&reply.answers),
        ["alias.good.example. CNAME", "apex.example. SOA"]
    );
}

#[tokio::test]
async fn a_negative_answer_for_an_allowed_name_has_an_soa_to_cache_it_by_and_a_denial_has_none() {
    let bench = Bench::new(&[aliasing().await]);
    for (name, kind, code, authorities) in [
        (
            "missing.good.example.",
            RecordType::A,
            ResponseCode::NXDomain,
            &["good.example. SOA"][..],
        ),
        (
            "alias.good.example.",
            RecordType::TXT,
            ResponseCode::NoError,
            &["apex.example. SOA"],
        ),
        (
            "alias.good.example.",
            RecordType::AAAA,
            ResponseCode::NoError,
            &[". SOA"],
        ),
        (
            "denied.example.",
            RecordType::A,
            ResponseCode::NXDomain,
            &[],
        ),
    ] {
        let reply = bench.ask(name, kind).await;
        assert_eq!(
            (reply.metadata.response_code, reply.answers.len()),
            (code, 0)
        );
        assert_eq!(outline(&reply.authorities), authorities);
        assert!(
            reply
                .authorities
                .iter()
                .all(|soa| (1..=30).contains(&soa.ttl))
        );
    }
}

#[tokio::test]
async fn a_chain_that_the_upstream_leaves_unfinished_is_followed_and_a_loop_fails() {
    let lazy = upstream(|name, reply| {
        reply.add_answer(match name {
            "loop.good.example." => cname(name, name),
            "alias.good.example." => cname(name, "far.example."),
            _ => record(name, RData::A(SERVER.into())),
        });
        Duration::ZERO
    });
    let bench = Bench::new(&[lazy.await]);
    assert_eq!(
        bench.resolve("alias.good.example.").await,
        (ResponseCode::NoError, 1)
    );
    assert_eq!(
        bench.resolve("loop.good.example.").await,
        (ResponseCode::ServFail, 0)
    );
}

#[tokio::test]
async fn on_one_tcp_connection_a_quick_answer_does_not_wait_for_a_slow_one() {
    let uneven = upstream(|name, _| {
        if name.starts_with("slow") {
            Duration::from_secs(2)
        } else {
            Duration::ZERO
        }
    });
    let bench = Bench::new(&[uneven.await]);
    let (mut client, far) = tokio::io::duplex(4096);
    tokio::spawn(server::serve_connection(
        bench.resolver.clone(),
        far,
        (NODE, 9).into(),
    ));
    for name in ["slow.good.example.", "quick.good.example."] {
        client
            .write_all(&framed(&query(name, RecordType::A)))
            .await
            .unwrap();
    }
    client.shutdown().await.unwrap();
    for name in ["quick.good.example.", "slow.good.example."] {
        let mut reply = vec![0; client.read_u16().await.unwrap().into()];
        client.read_exact(&mut reply).await.unwrap();
        assert_eq!(
            Message::from_vec(&reply).unwrap().queries[0]
                .name
                .to_ascii(),
            name
        );
    }
}

#[tokio::test]
async fn look_ups_under_enforce_and_under_observe_are_counted_apart() {
    let mut bench = Bench::new(&[sound(Duration::ZERO).await]);
    for mode in [Mode::Enforce, Mode::Observe, Mode::Observe] {
        bench.set_mode(mode);
        bench.resolve("other.example.").await;
    }
    let mut counts: Vec<_> = bench
        .records()
        .iter()
        .map(|record| (record.observed, record.count))
        .collect();
    counts.sort_unstable();
    assert_eq!(counts, [(false, 1), (true, 2)]);
}
