//! Users' sign-ins and sessions.

use super::*;

#[tokio::test]
async fn a_console_token_is_good_for_its_kind_and_its_time_and_a_user_has_only_so_many() {
    on_both(async |location| {
        let mut tx = open(&location).await.write().await.unwrap();
        for number in 0..33 {
            tx.add_sign_in(ConsoleToken::Link, &number.to_string(), "uh", 1000 + number)
                .await
                .unwrap();
        }
        tx.add_sign_in(ConsoleToken::Cookie, "ended", "uh", 0)
            .await
            .unwrap();
        for (kind, hash, credential) in [
            (ConsoleToken::Link, "1", Some("uh")),
            (ConsoleToken::Link, "0", None),
            (ConsoleToken::Cookie, "1", None),
            (ConsoleToken::Cookie, "ended", None),
        ] {
            assert_eq!(
                tx.credential_of_sign_in(kind, hash)
                    .await
                    .unwrap()
                    .as_deref(),
                credential,
                "{hash}"
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_refresh_token_is_sealed_and_its_session_goes_with_its_user() {
    on_both(async |location| {
        let mut tx = open(&location).await.write().await.unwrap();
        tx.add_user(&mut user()).await.unwrap();
        let now = tx.now();
        let mut session = SessionRecord {
            token_hash: "s".into(),
            user: "u".into(),
            renew_at: now + 100,
            valid_until: now + 200,
            ends_at: now + 300,
        };
        tx.add_session(&session).await.unwrap();
        tx.set_refresh_token("s", &"hunter2".into()).await.unwrap();
        assert!(tx.sessions_to_renew().await.unwrap().is_empty());
        session.renew_at = now;
        tx.update_session(&session).await.unwrap();
        assert_eq!(
            tx.sessions_to_renew().await.unwrap()[0].1.expose_secret(),
            "hunter2"
        );
        let stored: String = query_scalar("SELECT refresh_token FROM sessions")
            .fetch_one(&mut *tx.db)
            .await
            .unwrap();
        assert!(stored.starts_with(sealer::SEALED_V1));

        tx.note_use("u", now).await.unwrap();
        assert_eq!(tx.user("u").await.unwrap().unwrap().last_used_at, Some(now));
        assert!(tx.delete_temporary_rules_of("u").await.unwrap().is_empty());
        tx.delete_user("u").await.unwrap();
        assert!(tx.session("s").await.unwrap().is_none());
    })
    .await;
}
