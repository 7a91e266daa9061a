//! Cloud Storage, as far as Postern and OpenTofu's backend use it.

use postern_os::clock::{Timestamp, now};
use serde_json::{Value, json};

use super::{PROJECT, not_found, page, refusal, require};
use crate::clouds::State;
use crate::clouds::request::{Answer, Request};

/// Every piece of an upload but the last is a multiple of this.
const QUANTUM: usize = 256 << 10;

pub fn answer(state: &mut State, request: &Request) -> Result<Answer, Answer> {
    let parts = request.parts();
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    let missing = || not_found(request);
    if let ["storage", "v1", "b", bucket, ..] | ["upload", "storage", "v1", "b", bucket, ..] =
        parts[..]
    {
        state
            .resources
            .get(&format!("b/{bucket}"))
            .ok_or_else(missing)?;
    }
    Ok(match (&*request.method, &parts[..]) {
        ("GET", ["storage", "v1", "b"]) => {
            require(request, "storage.buckets.list")?;
            // A bucket with no settings is another project's.
            let own = state.resources.iter().filter(|(path, it)| {
                path.starts_with("b/") && !it.is_null() && request.parameter("project") == PROJECT
            });
            page(request, "items", own.map(|(_, it)| it.clone()).collect())
        }
        ("POST", ["storage", "v1", "b"]) => {
            require(request, "storage.buckets.create")?;
            let path = format!("b/{}", request.json()["name"].as_str().unwrap());
            if state.resources.contains_key(&path) {
                return Err(refusal(
                    409,
                    "conflict",
                    "The requested bucket name is not available",
                ));
            }
            state.resources.insert(path, request.json());
            Answer::json(request.json())
        }
        ("GET", ["storage", "v1", "b", bucket, "o"]) => {
            let start = format!("{bucket}/{}", request.parameter("prefix"));
            let found = state.objects.keys().filter(|path| path.starts_with(&start));
            page(
                request,
                "items",
                found.map(|path| state.resources[path].clone()).collect(),
            )
        }
        ("GET", ["storage", "v1", "b", bucket, "o", key])
            if request.parameter("alt") != "media" =>
        {
            Answer::json(
                state
                    .resources
                    .get(&format!("{bucket}/{key}"))
                    .ok_or_else(missing)?
                    .clone(),
            )
        }
        ("DELETE", ["storage", "v1", "b", bucket, "o", key]) => {
            let path = format!("{bucket}/{key}");
            state.resources.get(&path).ok_or_else(missing)?;
            check_generation(state, request, &path)?;
            state.resources.remove(&path);
            state.objects.remove(&path);
            Answer::status(204)
        }
        ("GET", ["storage", "v1", "b", bucket, "o", key @ ..] | [bucket, key @ ..]) => {
            Answer::bytes(
                state
                    .objects
                    .get(&format!("{bucket}/{}", key.join("/")))
                    .ok_or_else(missing)?
                    .clone(),
            )
        }
        (_, ["upload", "storage", "v1", "b", bucket, "o"]) => upload(state, request, bucket)?,
        _ => missing(),
    })
}

fn upload(state: &mut State, request: &Request, bucket: &str) -> Result<Answer, Answer> {
    let name = request.parameter("name");
    let path = format!("{bucket}/{name}");
    let draft = format!("uploads/{path}");
    let contents = match (&*request.method, request.parameter("uploadType")) {
        ("POST", "multipart") => {
            let text = String::from_utf8_lossy(&request.body);
            let boundary = request
                .header("content-type")
                .split_once("boundary=")
                .unwrap()
                .1;
            let last = text.split(&format!("\r\n--{boundary}")).nth(1).unwrap();
            last.split_once("\r\n\r\n").unwrap().1.into()
        }
        ("POST", "resumable") => {
            state.objects.insert(draft, Vec::new());
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(&request.query)
                .finish();
            return Ok(Answer::status(200).header(
                "location",
                format!(
                    "https://{}/{}?{query}&upload_id=1",
                    request.host, request.path
                ),
            ));
        }
        _ => {
            let received = state
                .objects
                .get_mut(&draft)
                .ok_or_else(|| not_found(request))?;
            let (start, end) = (received.len(), received.len() + request.body.len());
            let range = if start == end {
                "*".into()
            } else {
                format!("{start}-{}", end - 1)
            };
            received.extend(&request.body);
            match request
                .header("content-range")
                .strip_prefix(&format!("bytes {range}/"))
            {
                Some("*") if end % QUANTUM == 0 => return Ok(Answer::status(308)),
                Some(total) if total == end.to_string() => state.objects.remove(&draft).unwrap(),
                _ => return Err(refusal(400, "invalid", "Invalid Content-Range")),
            }
        }
    };
    check_generation(state, request, &path)?;
    let object = json!({
        "bucket": bucket, "name": name, "size": contents.len().to_string(), "generation": state.calls.len().to_string(),
        "updated": Timestamp(now()).to_string(),
    });
    state.objects.insert(path.clone(), contents);
    state.resources.insert(path, object.clone());
    Ok(Answer::json(object))
}

/// OpenTofu's lock rests on this.
fn check_generation(state: &State, request: &Request, path: &str) -> Result<(), Answer> {
    let generation = state
        .resources
        .get(path)
        .map_or(Value::from("0"), |object| object["generation"].clone());
    match request
        .query
        .get("ifGenerationMatch")
        .or(request.query.get("generation"))
    {
        Some(wanted) if generation != **wanted => {
            Err(refusal(412, "conditionNotMet", "Precondition Failed"))
        }
        _ => Ok(()),
    }
}
