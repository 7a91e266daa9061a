//! The resolver, with an upstream on the loopback.

use tokio::net::UdpSocket;

use super::*;
use crate::siblings;

const NODE: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

/// It fails the names that start with `fail`, and knows no other.
async fn upstream() -> Upstream {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let upstream = Upstream::new(&[socket.local_addr().unwrap()]).unwrap();
    tokio::spawn(async move {
        let mut buffer = [0; 1500];
        while let Ok((len, from)) = socket.recv_from(&mut buffer).await {
            let mut reply = Message::from_vec(&buffer[..len]).unwrap().into_response();
            let fails = reply.queries[0].name.to_ascii().starts_with("fail");
            reply.metadata.response_code = if fails { ResponseCode::ServFail } else { ResponseCode::NXDomain };
            socket.send_to(&reply.to_vec().unwrap(), from).await.unwrap();
        }
    });
    upstream
}

#[tokio::test]
async fn a_failed_look_up_has_the_uplink_checked_and_a_denied_or_unknown_name_does_not() {
    let ((feed, _, _root), uplink) = (siblings::tests::feed(), Arc::<Uplink>::default());
    lock(&feed.roster).members.insert(NODE, Member::new("id", "node", "c", NODE).into());
    let resolver = Resolver::new(feed.roster.clone(), upstream().await, feed, uplink.clone(), FlowLog::default());
    for (name, code, is_checked) in [
        ("fail.bad.example.", ResponseCode::NXDomain, false),
        ("unknown.good.example.", ResponseCode::NXDomain, false),
        ("fail.good.example.", ResponseCode::ServFail, true),
    ] {
        let mut query = Message::query();
        query.add_query(Query::query(Name::from_ascii(name).unwrap(), RecordType::A));
        let reply = resolver.reply(&resolver.caller(NODE).unwrap(), &query.to_vec().unwrap(), true).await.unwrap();
        for _ in 0..10 {
            uplink.step(&mut 0, true, async { true }).await;
        }
        assert_eq!((Message::from_vec(&reply).unwrap().metadata.response_code, uplink.is_lost()), (code, is_checked));
    }
}
