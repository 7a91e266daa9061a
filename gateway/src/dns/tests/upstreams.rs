//! Upstreams that refuse, dawdle, fall silent or disagree.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use hickory_proto::op::ResponseCode::{NXDomain, NoError, NotImp, Refused, ServFail};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::*;

const NAME: &str = "a.good.example.";

async fn until(condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .unwrap();
}

#[tokio::test]
async fn the_sound_upstream_is_heard_whatever_the_other_does_and_whichever_comes_first() {
    let closed_port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))
        .await
        .unwrap()
        .local_addr()
        .unwrap();
    let referring = upstream(|_, reply| {
        reply.metadata.recursion_available = false;
        Duration::ZERO
    });
    let unsound = [
        saying(Refused).await,
        saying(ServFail).await,
        saying(NotImp).await,
        sound(NEVER).await,
    ];
    for unsound in unsound.into_iter().chain([closed_port, referring.await]) {
        let sound = sound(Duration::from_millis(50)).await;
        for order in [[unsound, sound], [sound, unsound]] {
            assert_eq!(Bench::new(&order).resolve(NAME).await, (NoError, 1));
        }
    }
}

#[tokio::test]
async fn an_upstream_is_waited_for_as_long_as_a_client_would_wait() {
    assert_eq!(
        Bench::new(&[sound(Duration::from_millis(5500)).await])
            .resolve(NAME)
            .await,
        (NoError, 1)
    );
}

#[tokio::test]
async fn a_lost_query_is_sent_again() {
    let is_first = AtomicBool::new(true);
    let lossy = upstream(move |name, reply| {
        reply.add_answer(record(name, RData::A(SERVER.into())));
        if is_first.swap(false, Relaxed) {
            NEVER
        } else {
            Duration::ZERO
        }
    });
    assert_eq!(Bench::new(&[lossy.await]).resolve(NAME).await, (NoError, 1));
}

#[tokio::test]
async fn the_first_upstream_decides_whether_a_name_exists_even_if_it_is_the_slower() {
    let (knowing, ignorant) = (sound(Duration::from_secs(1)).await, saying(NXDomain).await);
    assert_eq!(
        Bench::new(&[knowing, ignorant]).resolve(NAME).await,
        (NoError, 1)
    );
    assert_eq!(
        Bench::new(&[ignorant, knowing]).resolve(NAME).await,
        (NXDomain, 0)
    );
    assert_eq!(
        Bench::new(&[saying(Refused).await, ignorant])
            .resolve(NAME)
            .await,
        (NXDomain, 0)
    );
}

#[tokio::test]
async fn an_answer_to_another_question_or_with_another_id_is_not_taken() {
    let forgeries: [fn(&mut Message); 2] = [
        |reply| reply.metadata.id ^= 1,
        |reply| reply.queries[0].name = Name::from_ascii("b.example.").unwrap(),
    ];
    for forge in forgeries {
        let forger = upstream(move |name, reply| {
            reply.add_answer(record(name, RData::A(Ipv4Addr::new(192, 0, 2, 66).into())));
            forge(reply);
            Duration::ZERO
        });
        let reply = Bench::new(&[forger.await, sound(Duration::ZERO).await])
            .ask(NAME, RecordType::A)
            .await;
        assert_eq!(reply.answers[0].data, RData::A(SERVER.into()));
    }
}

#[tokio::test]
async fn a_truncated_answer_is_fetched_over_tcp_or_with_edns_whichever_works() {
    for speaks_edns in [true, false] {
        let address = upstream(move |name, reply| {
            match (reply.edns.is_some(), speaks_edns) {
                (false, _) => reply.metadata.truncation = true,
                (true, true) => drop(reply.add_answer(record(name, RData::A(SERVER.into())))),
                (true, false) => reply.metadata.response_code = ResponseCode::FormErr,
            }
            Duration::ZERO
        });
        let address = address.await;
        if !speaks_edns {
            let listener = TcpListener::bind(address).await.unwrap();
            tokio::spawn(async move {
                let (mut stream, _) = listener.accept().await.unwrap();
                let mut request = vec![0; stream.read_u16().await.unwrap().into()];
                stream.read_exact(&mut request).await.unwrap();
                let mut reply = Message::from_vec(&request).unwrap().into_response();
                reply.add_answer(record(NAME, RData::A(SERVER.into())));
                stream
                    .write_all(&framed(&reply.to_vec().unwrap()))
                    .await
                    .unwrap();
            });
        }
        assert_eq!(Bench::new(&[address]).resolve(NAME).await, (NoError, 1));
    }
}

#[tokio::test]
async fn nodes_that_ask_the_same_share_one_look_up_and_a_failure_is_not_kept() {
    let asked = Arc::new(AtomicUsize::new(0));
    let counter = asked.clone();
    let failing_once = upstream(move |name, reply| {
        match counter.fetch_add(1, Relaxed) {
            0 => reply.metadata.response_code = ServFail,
            _ => drop(reply.add_answer(record(name, RData::A(SERVER.into())))),
        }
        Duration::ZERO
    });
    let bench = Bench::new(&[failing_once.await]);
    assert_eq!(bench.resolve(NAME).await, (ServFail, 0));
    assert_eq!(
        tokio::join!(bench.resolve(NAME), bench.resolve(NAME)),
        ((NoError, 1), (NoError, 1))
    );
    assert_eq!(
        (bench.resolve(NAME).await, asked.load(Relaxed)),
        ((NoError, 1), 2)
    );
}

#[tokio::test]
async fn with_no_node_asking_a_silent_upstream_is_found_out_and_so_is_its_return() {
    let is_silent = Arc::new(AtomicBool::new(true));
    let switch = is_silent.clone();
    let address = upstream(move |_, _| {
        if switch.load(Relaxed) {
            NEVER
        } else {
            Duration::ZERO
        }
    })
    .await;
    let upstream = Bench::new(&[address]).resolver.cache.upstream.clone();
    tokio::spawn(upstream.clone().watch());
    assert!(!upstream.is_tested());
    until(|| upstream.is_tested()).await;
    assert_eq!(
        upstream.fault().unwrap(),
        format!("no name resolves: the upstream resolver {address} does not answer")
    );
    is_silent.store(false, Relaxed);
    until(|| upstream.fault().is_none()).await;
}

/// Starts a resolver that knows the names under `good.example`, and refuses all others.
async fn private() -> SocketAddr {
    upstream(|name, reply| {
        match name {
            NAME => drop(reply.add_answer(record(name, RData::A(SERVER.into())))),
            _ if name.ends_with(".good.example.") => reply.metadata.response_code = NXDomain,
            _ => reply.metadata.response_code = Refused,
        }
        Duration::ZERO
    })
    .await
}

#[tokio::test]
async fn an_upstream_that_knows_only_private_names_is_found_well_by_the_policys_names_with_no_node_asking()
 {
    let upstream = Bench::new(&[private().await])
        .resolver
        .cache
        .upstream
        .clone();
    tokio::spawn(upstream.clone().watch());
    until(|| upstream.fault().is_some()).await;
    upstream.note_rules(
        "c",
        &[Rule::for_destination("*.good.example", None).unwrap()],
    );
    until(|| upstream.fault().is_none()).await;
}

#[tokio::test]
async fn a_private_upstream_that_refuses_every_probe_is_still_asked_before_a_public_one() {
    let private = private().await;
    let bench = Bench::new(&[private, saying(NXDomain).await]);
    let upstream = &bench.resolver.cache.upstream;
    let is_up = upstream
        .metrics
        .upstream_up
        .with_label_values(&[private.to_string()]);
    is_up.set(1);
    tokio::spawn(upstream.clone().watch());
    until(|| is_up.get() == 0).await;
    assert_eq!(bench.resolve(NAME).await, (NoError, 1));
}

#[tokio::test]
async fn a_cache_whose_own_upstream_is_dead_is_found_out_though_it_knows_the_root_and_so_is_its_return()
 {
    let is_cut_off = Arc::new(AtomicBool::new(true));
    let switch = is_cut_off.clone();
    let cache = upstream(move |name, reply| {
        if name != "." && switch.load(Relaxed) {
            reply.metadata.response_code = ServFail;
        }
        Duration::ZERO
    });
    let bench = Bench::new(&[cache.await]);
    let upstream = &bench.resolver.cache.upstream;
    tokio::spawn(upstream.clone().watch());
    until(|| upstream.is_tested()).await;
    assert_eq!(bench.resolve(NAME).await, (ServFail, 0));
    until(|| {
        upstream
            .fault()
            .is_some_and(|fault| fault.ends_with("answers \"Server Failure\""))
    })
    .await;
    is_cut_off.store(false, Relaxed);
    until(|| upstream.fault().is_none()).await;
}

#[tokio::test]
async fn one_broken_zone_does_not_take_a_sound_upstream_down() {
    let sound = upstream(|name, reply| {
        reply.metadata.response_code = if name.ends_with(".good.example.") {
            ServFail
        } else {
            NXDomain
        };
        Duration::ZERO
    });
    let bench = Bench::new(&[sound.await]);
    let upstream = &bench.resolver.cache.upstream;
    tokio::spawn(upstream.clone().watch());
    for _ in 0..50 {
        assert_eq!(
            (bench.resolve(NAME).await.0, upstream.fault()),
            (ServFail, None)
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn a_later_upstreams_answer_is_kept_only_briefly_while_an_earlier_one_has_yet_to_answer() {
    let bench = Bench::new(&[sound(NEVER).await, sound(Duration::ZERO).await]);
    let look_up = bench
        .resolver
        .cache
        .look_up(&"a.good.example".parse().unwrap(), RecordType::A, async {})
        .await;
    assert!((1..=30).contains(&look_up.unwrap().ttl()));
}

#[tokio::test]
async fn a_failed_look_up_has_a_record_and_has_the_uplink_checked_and_a_denied_or_unknown_name_has_neither()
 {
    let picky = upstream(|name, reply| {
        reply.metadata.response_code = if name.starts_with("fail") {
            ServFail
        } else {
            NXDomain
        };
        Duration::ZERO
    });
    let mut bench = Bench::new(&[picky.await]);
    for (name, code, has_failed) in [
        ("fail.bad.example.", NXDomain, false),
        ("unknown.good.example.", NXDomain, false),
        ("fail.good.example.", ServFail, true),
    ] {
        assert_eq!(bench.resolve(name).await.0, code);
        for _ in 0..10 {
            bench.resolver.uplink.step(&mut 0, async { true }).await;
        }
        assert_eq!(bench.resolver.uplink.is_lost(), has_failed);
    }
    let failures: Vec<_> = bench
        .records()
        .into_iter()
        .filter(|record| record.verdict == "allowed")
        .collect();
    let [failure] = &failures[..] else {
        panic!("{failures:?}")
    };
    assert_eq!(
        (failure.host(), failure.code()),
        ("fail.good.example", "look-up-failed")
    );
    assert!(
        failure.reason.ends_with("answers \"Server Failure\""),
        "{}",
        failure.reason
    );
    let count = |outcome: &str| {
        bench
            .resolver
            .cache
            .upstream
            .metrics
            .queries
            .with_label_values(&[outcome])
            .get()
    };
    assert_eq!(["denied", "answered", "failed"].map(count), [1, 1, 1]);
}

#[tokio::test]
async fn a_look_up_that_hangs_has_the_uplink_checked_before_it_fails() {
    let bench = Bench::new(&[upstream(|_, _| Duration::from_secs(3600)).await]);
    let uplink = &bench.resolver.uplink;
    let checked = async {
        while !uplink.is_lost() {
            uplink.step(&mut 0, async { true }).await;
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    };
    tokio::select! {
        () = checked => {}
        _ = bench.resolve("slow.good.example.") => panic!("the look-up ended first"),
    }
}
