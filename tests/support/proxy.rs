//! Stands between an agent and the real API server, to count requests, see each write, and cause trouble.

use std::{
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use futures::stream;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use super::{
    RUNTIME,
    api::{CLIENT, SERVER},
    lab,
};

#[derive(Clone)]
pub struct Call {
    pub at: Instant,
    pub method: String,
    pub path: String,
    pub token: String,
    pub status: u16,
    pub is_compressed: bool,
    /// The Node, after a write that went through.
    pub written: Value,
}

impl Call {
    pub fn is_node_write(&self) -> bool {
        self.method == "PATCH" && self.path.contains("/nodes/")
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trouble {
    Cut,
    ExpireWatch,
    Stall(Duration),
    Throttle(Duration),
}

struct State {
    calls: Mutex<Vec<Call>>,
    lasting: Mutex<Option<(Trouble, Instant)>>,
    to_watches: broadcast::Sender<Trouble>,
}

pub struct Proxy {
    /// The flag that sends an agent through it. Its token is in the lab's file `token`.
    pub flag: String,
    state: Arc<State>,
}

impl Proxy {
    pub fn start() -> Self {
        let listener = RUNTIME
            .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
            .unwrap();
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "proxy",
            "clusters": [{"name": "proxy", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
            "users": [{"name": "agent", "user": {"tokenFile": lab::file("token", "admin")}}],
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "agent"}}]});
        let state = Arc::new(State {
            calls: Mutex::default(),
            lasting: Mutex::default(),
            to_watches: broadcast::channel(8).0,
        });
        let shared = state.clone();
        RUNTIME.spawn(async {
            axum::serve(
                listener,
                Router::new().fallback(move |request| forward(shared.clone(), request)),
            )
            .await
        });
        Self {
            flag: format!(
                "--kubeconfig {}",
                lab::file("proxy.kubeconfig", config.to_string())
            ),
            state,
        }
    }

    pub fn cause(&self, trouble: Trouble) {
        if let Trouble::Stall(span) | Trouble::Throttle(span) = trouble {
            *self.state.lasting.lock().unwrap() = Some((trouble, Instant::now() + span));
        }
        let _ = self.state.to_watches.send(trouble);
    }

    /// The calls since the last time.
    pub fn take(&self) -> Vec<Call> {
        std::mem::take(&mut self.state.calls.lock().unwrap())
    }
}

async fn forward(state: Arc<State>, request: Request) -> Response {
    let (at, (parts, body)) = (Instant::now(), request.into_parts());
    let lasting = state
        .lasting
        .lock()
        .unwrap()
        .filter(|(_, until)| *until > at);
    match lasting {
        Some((Trouble::Throttle(_), _)) => {
            return Response::builder()
                .status(429)
                .header("retry-after", "1")
                .body(Body::empty())
                .unwrap();
        }
        Some((_, until)) => tokio::time::sleep_until(until.into()).await,
        None => {}
    }
    let token = parts
        .headers
        .get("authorization")
        .map_or("", |value| value.to_str().unwrap())
        .to_owned();
    let mut call = Call {
        at,
        method: parts.method.to_string(),
        path: parts.uri.to_string(),
        token,
        status: 0,
        is_compressed: false,
        written: Value::Null,
    };
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let sent = CLIENT
        .request(parts.method, format!("{SERVER}{}", parts.uri))
        .headers(parts.headers)
        .body(body)
        .send()
        .await;
    let Ok(upstream) = sent else {
        state.calls.lock().unwrap().push(call);
        return Response::new(Body::from_stream(stream::iter([io::Result::<Bytes>::Err(
            io::Error::other("down"),
        )])));
    };
    call.status = upstream.status().as_u16();
    let mut response = Response::builder()
        .status(call.status)
        .header("content-type", "application/json");
    if let Some(encoding) = upstream.headers().get("content-encoding") {
        call.is_compressed = true;
        response = response.header("content-encoding", encoding);
    }
    if !call.path.contains("watch=true") {
        let bytes = upstream.bytes().await.unwrap_or_default();
        if call.is_node_write() && call.status == 200 {
            call.written = serde_json::from_slice(&bytes).unwrap_or_default();
        }
        state.calls.lock().unwrap().push(call);
        return response.body(bytes.into()).unwrap();
    }
    state.calls.lock().unwrap().push(call);
    let events = stream::unfold(
        Some((upstream, state.to_watches.subscribe())),
        async |open| {
            let (mut upstream, mut troubles) = open?;
            loop {
                tokio::select! {
                    chunk = upstream.chunk() => return Some((chunk.transpose()?.map_err(io::Error::other), Some((upstream, troubles)))),
                    Ok(trouble) = troubles.recv() => match trouble {
                        Trouble::Cut => return Some((Err(io::Error::other("cut")), None)),
                        Trouble::ExpireWatch => {
                            let gone = json!({"type": "ERROR", "object": {"kind": "Status", "apiVersion": "v1", "status": "Failure",
                                "reason": "Expired", "message": "too old resource version", "code": 410}});
                            return Some((Ok(format!("{gone}\n").into()), None));
                        }
                        Trouble::Stall(span) => tokio::time::sleep(span).await,
                        Trouble::Throttle(_) => {}
                    },
                }
            }
        },
    );
    response.body(Body::from_stream(events)).unwrap()
}
