//! The upstream resolver. It remembers what it was asked.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex};

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::rdata::NS;
use hickory_proto::rr::{Name, RData, Record, RecordType};

use super::{DNS, FILES, OTHER, REGISTRIES};
use crate::Host;

#[derive(Clone, Default)]
pub struct Zone(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    records: HashMap<String, (u32, Vec<RData>)>,
    queries: Vec<Message>,
}

impl Zone {
    pub(super) fn serve(host: &Host) -> Self {
        let zone = Self::default();
        for (name, address) in [
            ("files.example.com", FILES),
            ("other.example.net", OTHER),
            ("registry.k8s.io", REGISTRIES),
            ("gcr.io", REGISTRIES),
            ("ghcr.io", REGISTRIES),
            ("quay.io", REGISTRIES),
            ("registry.example.com", REGISTRIES),
        ] {
            zone.point(name, &[address]);
        }
        let (udp, tcp) = host.inside(|| {
            (
                UdpSocket::bind((DNS, 53)).unwrap(),
                TcpListener::bind((DNS, 53)).unwrap(),
            )
        });
        let (over_udp, over_tcp) = (zone.clone(), zone.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok((len, from)) = udp.recv_from(&mut buffer) {
                let _ = udp.send_to(&over_udp.reply(&buffer[..len], true), from);
            }
        });
        std::thread::spawn(move || {
            for mut stream in tcp.incoming().flatten() {
                let (zone, mut len) = (over_tcp.clone(), [0; 2]);
                std::thread::spawn(move || -> std::io::Result<()> {
                    loop {
                        stream.read_exact(&mut len)?;
                        let mut query = vec![0; u16::from_be_bytes(len).into()];
                        stream.read_exact(&mut query)?;
                        let reply = zone.reply(&query, false);
                        stream.write_all(
                            &[&(reply.len() as u16).to_be_bytes()[..], &reply].concat(),
                        )?;
                    }
                });
            }
        });
        zone
    }

    pub fn point(&self, name: &str, addresses: &[Ipv4Addr]) {
        self.set(
            name,
            300,
            addresses
                .iter()
                .map(|address| RData::A((*address).into()))
                .collect(),
        );
    }

    pub fn set(&self, name: &str, ttl: u32, data: Vec<RData>) {
        self.0
            .lock()
            .unwrap()
            .records
            .insert(name.into(), (ttl, data));
    }

    pub fn queries(&self) -> Vec<Message> {
        self.0.lock().unwrap().queries.clone()
    }

    /// The names that were queried, spelt as they were in the queries.
    pub fn asked_names(&self) -> Vec<String> {
        self.queries()
            .iter()
            .map(|query| {
                query.queries[0]
                    .name
                    .to_ascii()
                    .trim_end_matches('.')
                    .into()
            })
            .collect()
    }

    fn reply(&self, bytes: &[u8], over_udp: bool) -> Vec<u8> {
        let request = Message::from_vec(bytes).unwrap();
        let mut contents = self.0.lock().unwrap();
        let (mut reply, query) = (request.clone().into_response(), &request.queries[0]);
        reply.metadata.recursion_available = true;
        // A gateway asks this each second, to see that its upstream is there.
        if query.name.is_root() && query.query_type == RecordType::NS {
            let server = RData::NS(NS(Name::from_ascii("a.root-servers.example.").unwrap()));
            return reply
                .add_answer(Record::from_rdata(Name::root(), 300, server))
                .to_vec()
                .unwrap();
        }
        // A gateway that doubts its resolver probes it with such a name, which is left out of the log.
        if !query.name.to_ascii().starts_with("postern-probe-") {
            contents.queries.push(request.clone());
        }

        let (mut name, wild): (Option<Name>, _) = (
            Some(query.name.clone()),
            (300, vec![RData::A(FILES.into())]),
        );
        while let Some(owner) = name.take() {
            let text = owner.to_ascii().trim_end_matches('.').to_lowercase();
            let Some((ttl, all)) = contents
                .records
                .get(&text)
                .or(text.ends_with(".wild.example.com").then_some(&wild))
            else {
                reply.metadata.response_code = ResponseCode::NXDomain;
                break;
            };
            for data in all {
                if let RData::CNAME(target) = data {
                    name = Some(target.0.clone());
                } else if data.record_type() != query.query_type {
                    continue;
                }
                reply.add_answer(Record::from_rdata(owner.clone(), *ttl, data.clone()));
            }
        }
        let whole = reply.to_vec().unwrap();
        if over_udp && whole.len() > request.max_payload().into() {
            reply.truncate().to_vec().unwrap()
        } else {
            whole
        }
    }
}
