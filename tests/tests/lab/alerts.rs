//! The webhook.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use postern_lab::denial::{Denial, Evidence, assert_denied};
use postern_lab::{DIR, eventually, lab_test};
use ring::hmac;
use serde_json::Value;

use crate::clusters::*;
use crate::{AWS, assert_has, worker};

const SECRET: &[u8] = b"twenty-four bytes of key";

/// Keeps each alert whose signature is right, and fails its first call.
fn receive() -> Arc<Mutex<Vec<Value>>> {
    let (listener, alerts) = (
        TcpListener::bind("10.10.0.1:8080").unwrap(),
        Arc::<Mutex<Vec<Value>>>::default(),
    );
    let kept = alerts.clone();
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let mut stream = BufReader::new(stream.unwrap());
            let head: Vec<String> = stream
                .by_ref()
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let header = |name: &str| {
                head.iter()
                    .find_map(|line| line.strip_prefix(&format!("{name}: ")))
                    .unwrap()
            };
            let mut body = vec![0; header("content-length").parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            let signed = [
                format!("{}.{}.", header("webhook-id"), header("webhook-timestamp")).as_bytes(),
                &body,
            ]
            .concat();
            let signature = BASE64_STANDARD.encode(hmac::sign(
                &hmac::Key::new(hmac::HMAC_SHA256, SECRET),
                &signed,
            ));
            if number > 0 && header("webhook-signature") == format!("v1,{signature}") {
                kept.lock()
                    .unwrap()
                    .push(serde_json::from_slice(&body).unwrap());
            }
            write!(
                stream.get_mut(),
                "HTTP/1.1 {} \r\nconnection: close\r\n\r\n",
                if number == 0 { 503 } else { 204 }
            )
            .unwrap();
        }
    });
    alerts
}

#[test]
fn each_alert_reaches_the_webhook_signed_and_once() {
    lab_test(&[], |lab| {
        let alerts = receive();
        write(
            "secret",
            format!("whsec_{}\r\n", BASE64_STANDARD.encode(SECRET)),
        );
        let flags = [
            "--webhook-url",
            "http://10.10.0.1:8080/",
            "--webhook-secret-file",
            &format!("{DIR}/secret"),
        ];
        lab.start_hub_with(|command| _ = command.args(flags));
        lab.apply(AWS).ok();
        lab.start_gateway(&[]);
        let message = |kind: &str| {
            let find = || {
                Some(
                    alerts
                        .lock()
                        .unwrap()
                        .iter()
                        .find(|alert| alert["kind"] == kind)?["message"]
                        .as_str()?
                        .to_owned(),
                )
            };
            eventually(&format!("{kind} is raised"), find)
        };

        let [waiting, control] = control_planes(lab, 2).try_into().ok().unwrap();
        lab.wait_for_node(&control.id, "pending");
        lab.cli(&format!("nodes approve {}", control.id)).ok();
        let node = worker(lab);
        for _ in 0..3 {
            assert_denied(
                &node.host,
                "https://quay.io/",
                Denial::Lookup,
                Evidence::FlowRecord(lab, "no-rule"),
            );
        }
        assert_has(
            &message("registry_denied"),
            &format!("denies node {} the registry quay.io", node.id),
        );
        assert_has(
            &message("node_pending"),
            &format!("node {} waits for approval", waiting.id),
        );
        waiting.reboot();
        assert_has(&message("second_key"), &waiting.id);

        assert_one_cluster(std::slice::from_ref(&control));
        (0..2).for_each(|_| {
            assert_has(
                &lab.cli("backups create prod").stderr,
                "this lab runs no etcd",
            )
        });
        assert_has(
            &message("backup_failed"),
            "the backup of cluster prod failed",
        );

        lab.kill_hub();
        control.power_off();
        lab.aws.terminate(&control.id);
        lab.start_hub_with(|command| _ = command.args(flags));
        assert_has(&message("quorum_at_risk"), "etcd does not answer");
        lab.gateway = None;
        assert_has(&message("gateway_lost"), "is lost: it is not connected");
        assert_eq!(alerts.lock().unwrap().len(), 6, "{alerts:?}");
    });
}
