//! Who may send what, and whose timers run.

use super::*;

#[test]
fn peers_come_and_go_while_the_others_keep_their_sessions() {
    let mut gateway = End::new(1);
    let mut nodes: Vec<_> = (2..40)
        .map(|number| End::joined(number, &mut gateway))
        .collect();
    let mut removed = nodes.remove(0);
    gateway.engine.remove_peer(removed.key.public());
    gateway
        .engine
        .set_peer(nodes[0].key.public(), Peer::Node(nodes[0].address));

    removed.transmit(&[packet(removed.address, SERVER, 10)]);
    gateway.transmit(&[packet(SERVER, removed.address, 10)]);
    exchange(&mut removed, &mut gateway);
    assert!(gateway.out.packets.is_empty() && removed.out.packets.is_empty());
    nodes
        .iter_mut()
        .for_each(|node| assert_connected(node, &mut gateway));
}

#[test]
fn a_node_cannot_send_from_another_address() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    let other = End::joined(3, &mut gateway);
    node.transmit(&[
        packet(other.address, SERVER, 10),
        packet(SERVER, SERVER, 10),
    ]);
    assert_eq!(node.pass_to(&mut gateway), 2);
    assert!(gateway.out.packets.is_empty());
}

#[test]
fn a_new_key_for_an_address_displaces_the_old() {
    let mut gateway = End::new(1);
    let mut old = End::joined(2, &mut gateway);
    let mut new = End::joined(2, &mut gateway);
    old.transmit(&[packet(old.address, SERVER, 10)]);
    old.pass_to(&mut gateway);
    assert!(gateway.out.packets.is_empty());
    assert_connected(&mut new, &mut gateway);
}

#[test]
fn an_unknown_key_gets_no_answer_and_is_let_in_soon_after_it_is_added() {
    let mut gateway = End::new(1);
    let mut node = End::calling(2, &mut gateway);
    gateway.engine.remove_peer(node.key.public());
    node.pass_to(&mut gateway);
    assert!(gateway.out.datagrams.is_empty());

    gateway
        .engine
        .set_peer(node.key.public(), Peer::Node(node.address));
    node.engine
        .tick(Instant::now() + Duration::from_millis(250), &mut node.out);
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn datagrams_of_one_size_leave_in_one_call() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    let packets = [1000, 1000, 1000, 10, 1000, 1200].map(|len| packet(node.address, SERVER, len));
    node.out.sends = 0;
    node.transmit(&packets);
    assert_eq!(node.out.sends, 3);
    node.pass_to(&mut gateway);
    assert_eq!(gateway.out.packets, packets);
}

#[test]
fn packets_in_flight_survive_a_rekey() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    let (_, old) = node.out.datagrams.remove(0);

    node.engine
        .peers
        .with_key(gateway.key.public())
        .unwrap()
        .initiate_handshake(&mut node.out);
    exchange(&mut node, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    assert_ne!(
        node.out.datagrams[0].1[4..8],
        old[4..8],
        "a new session has a new index"
    );
    node.pass_to(&mut gateway);
    gateway.receive(node.endpoint, &old);
    assert_eq!(gateway.out.packets.len(), 2);
}

#[test]
fn only_fresh_data_moves_a_node() {
    let elsewhere: SocketAddr = ([10, 9, 9, 9], 1).into();
    let mut gateway = End::new(1);
    let mut node = End::calling(2, &mut gateway);
    let initiation = node.out.datagrams[0].1.clone();
    gateway.receive(elsewhere, &initiation);
    gateway.out.datagrams.clear();
    gateway.transmit(&[packet(SERVER, node.address, 10)]);
    assert!(
        gateway.out.datagrams.is_empty(),
        "a handshake alone gives the node no endpoint"
    );

    node.engine
        .tick(Instant::now() + Duration::from_secs(1), &mut node.out);
    exchange(&mut node, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 10)]);
    let data = node.out.datagrams[0].1.clone();
    node.pass_to(&mut gateway);
    gateway.receive(elsewhere, &data);
    gateway.transmit(&[packet(SERVER, node.address, 10)]);
    assert_eq!(gateway.out.packets.drain(..).count(), 1);
    assert_eq!(gateway.out.datagrams.pop().unwrap().0, node.endpoint);

    node.endpoint = elsewhere;
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn forged_datagrams_of_any_length_are_dropped() {
    let mut gateway = End::new(1);
    let mut node = End::joined(2, &mut gateway);
    node.transmit(&[packet(node.address, SERVER, 500)]);
    let real = node.out.datagrams.remove(0).1;
    for (kind, len) in
        (0..6).flat_map(|kind| (1..200).chain([9000, 65_535]).map(move |len| (kind, len)))
    {
        let mut forged = real.clone();
        forged[0] = kind;
        forged.resize(len, 0);
        gateway.receive(node.endpoint, &forged);
    }
    assert!(gateway.out.packets.is_empty() && gateway.out.datagrams.is_empty());
    assert_connected(&mut node, &mut gateway);
}

#[test]
fn only_a_node_with_recent_data_is_ticked() {
    let mut gateway = End::new(1);
    let mut nodes: Vec<_> = (2..10)
        .map(|number| End::joined(number, &mut gateway))
        .collect();
    assert_eq!(gateway.engine.awake.len(), 0);
    for _ in 0..2 {
        assert_connected(&mut nodes[0], &mut gateway);
        gateway
            .engine
            .tick(Instant::now() + Duration::from_secs(16), &mut gateway.out);
        assert_eq!(gateway.engine.awake.len(), 1);
        gateway
            .engine
            .tick(Instant::now() + Duration::from_secs(21), &mut gateway.out);
        assert_eq!(gateway.engine.awake.len(), 0);
    }
}

#[test]
fn a_key_that_moves_to_another_shards_address_is_there_alone_whichever_hears_first() {
    for order in [[0, 1], [1, 0]] {
        let identity = Arc::new(Identity::new(PrivateKey::generate()));
        let key = PrivateKey::generate().public();
        let mut shards = [0, 1].map(|index| {
            Engine::new(
                identity.clone(),
                Shard { index, count: 2 },
                Unfiltered,
                Merging::Tcp,
            )
        });
        for (number, counts) in [(2, [1, 0]), (3, [0, 1])] {
            order.iter().for_each(|index| {
                shards[*index].set_peer(key, Peer::Node([198, 18, 0, number].into()))
            });
            assert_eq!(shards.each_ref().map(|shard| shard.peers().count()), counts);
            assert_eq!(identity.shards()[&key], usize::from(number % 2));
        }
        shards.iter_mut().for_each(|shard| shard.remove_peer(key));
        assert!(identity.shards().is_empty());
    }
}

#[test]
fn a_sleeping_peers_new_session_is_dated_by_the_clock_and_not_by_its_last_tick() {
    let mut gateway = End::new(1);
    let mut node = End::calling(2, &mut gateway);
    std::thread::sleep(Duration::from_millis(20));
    let began = Instant::now();
    exchange(&mut node, &mut gateway);
    let age = gateway
        .engine
        .peers()
        .next()
        .unwrap()
        .since_handshake
        .unwrap();
    assert!(
        age <= began.elapsed() + Duration::from_millis(10),
        "{age:?}"
    );
}
