//! Requests to one endpoint: follows its redirects and answers its challenges.
//!
//! The login and the headers from `hosts.toml` go only to the endpoint's own host. Another host that
//! it redirects to may have a challenge too, which is answered anonymously.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use reqwest::{
    Client, Method, Response, StatusCode, Url,
    header::{AUTHORIZATION, HeaderMap},
};
use tokio::sync::{Mutex, OnceCell};

use super::{
    Endpoint, RegistryError, Transport,
    auth::Authorizer,
    redirect::{self, Arrival, is_same_host},
    session::{LoginRenewal, Refusal, Session},
};
use crate::model::image::{ImageName, Login};

/// How often one URL may be refused. That leaves room for a new token and for several fresh logins.
const MAX_REFUSALS: usize = 8;

/// What can be asked of a repository, by tag or by digest.
#[derive(Clone, Copy)]
pub(super) enum RegistryResource<'a> {
    Tag(&'a str),
    Manifest(&'a str),
    Blob(&'a str),
}

#[derive(Clone, Copy)]
pub(super) struct RegistryRequest<'a> {
    pub method: &'a Method,
    pub resource: RegistryResource<'a>,
    pub headers: &'a HeaderMap,
}

pub(super) struct RegistryResponse {
    /// Its status is a success.
    pub response: Response,
    /// The method that was answered, which is GET where a HEAD was refused.
    pub method: Method,
    /// Where the request ended up if it was redirected, which is usually a signed URL of a store.
    pub redirect: Option<Url>,
}

pub(super) struct EndpointClient {
    endpoint: Endpoint,
    image: ImageName,
    /// Built on first use, because that reads every CA of the host.
    client: OnceCell<Client>,
    session: Arc<Session>,
    /// The sessions with the hosts that the endpoint redirects to, by origin.
    other_sessions: Mutex<HashMap<String, Arc<Session>>>,
    pub renewal: Option<LoginRenewal>,
    was_unreachable: AtomicBool,
}

/// A host on a request's way, and what that host may be shown.
struct Peer<'a> {
    session: Arc<Session>,
    headers: HeaderMap,
    renewal: Option<&'a LoginRenewal>,
}

impl EndpointClient {
    /// `login` is used only if it is for this endpoint's host.
    pub fn new(endpoint: &Endpoint, image: &ImageName, login: Option<&Login>) -> Self {
        let credential = match login {
            Some(login) if login.host == endpoint.host() => Some(login.credential.clone()),
            _ => endpoint.credential.clone(),
        };
        Self {
            endpoint: endpoint.clone(),
            image: image.clone(),
            client: OnceCell::new(),
            session: Arc::new(Session::new(credential)),
            other_sessions: Mutex::default(),
            renewal: None,
            was_unreachable: AtomicBool::new(false),
        }
    }

    /// What comes by digest can be checked, so it takes less trust than resolving a tag does.
    pub fn may_serve(&self, resource: RegistryResource) -> bool {
        match resource {
            RegistryResource::Tag(_) => self.endpoint.can_resolve,
            RegistryResource::Manifest(_) | RegistryResource::Blob(_) => self.endpoint.can_pull,
        }
    }

    pub fn is_host_of(&self, url: &Url) -> bool {
        is_same_host(&self.endpoint.base, url)
    }

    /// Whether the latest request could not connect.
    pub fn was_unreachable(&self) -> bool {
        self.was_unreachable.load(Ordering::Relaxed)
    }

    /// A HEAD that the endpoint does not support is sent again as a GET.
    pub async fn send(
        &self,
        transport: &Transport,
        request: RegistryRequest<'_>,
    ) -> Result<RegistryResponse, RegistryError> {
        let url = self.url_of(request.resource);
        let mut outcome = self.send_to(transport, request, &url).await;
        if request.method == Method::HEAD && outcome.as_ref().is_err_and(refuses_method) {
            let method = &Method::GET;
            let request = RegistryRequest { method, ..request };
            outcome = self.send_to(transport, request, &url).await;
        }

        let is_unreachable = outcome.as_ref().is_err_and(RegistryError::is_unreachable);
        self.was_unreachable
            .store(is_unreachable, Ordering::Relaxed);
        outcome
    }

    /// Sends the request to `start`, which is the endpoint or a URL that it has redirected to.
    pub async fn send_to(
        &self,
        transport: &Transport,
        request: RegistryRequest<'_>,
        start: &Url,
    ) -> Result<RegistryResponse, RegistryError> {
        let build_client = async || transport.client(&self.endpoint.connection);
        let client = self.client.get_or_try_init(build_client).await?;

        let host = self.endpoint.host();
        let send = |url| async move { self.send_signed_in(client, request, &url).await };
        let Arrival { response, redirect } = redirect::follow(start, host, send).await?;
        if !response.status().is_success() {
            return Err(RegistryError::from_status(&response));
        }
        Ok(RegistryResponse {
            response,
            method: request.method.clone(),
            redirect,
        })
    }

    /// Sends the request to one URL, and again for as long as there is a new way to sign in.
    async fn send_signed_in(
        &self,
        client: &Client,
        request: RegistryRequest<'_>,
        url: &Url,
    ) -> Result<Response, RegistryError> {
        let peer = self.peer_at(url).await;
        let authorizer = Authorizer {
            client,
            endpoint: url,
            headers: &peer.headers,
            repository: &self.image.repository,
        };

        let mut refusals = 0;
        loop {
            let sent = peer.session.authorization().await;
            let mut headers = request.headers.clone();
            headers.extend(peer.headers.clone());
            if let Some(header) = &sent.header {
                headers.insert(AUTHORIZATION, header.clone());
            }
            let builder = client.request(request.method.clone(), url.clone());
            let response = builder.headers(headers).send().await?;

            if !self.refuses_login(&response, request.resource) {
                peer.session.accepted(&sent).await;
                return Ok(response);
            }
            if refusals == MAX_REFUSALS {
                return Ok(response);
            }
            let refusal = Refusal {
                response: &response,
                sent: &sent,
                is_repeated: refusals > 0,
            };
            peer.session
                .recover(refusal, &authorizer, peer.renewal)
                .await?;
            refusals += 1;
        }
    }

    async fn peer_at(&self, url: &Url) -> Peer<'_> {
        if is_same_host(&self.endpoint.base, url) {
            return Peer {
                session: self.session.clone(),
                headers: self.endpoint.headers.clone(),
                renewal: self.renewal.as_ref(),
            };
        }
        let mut sessions = self.other_sessions.lock().await;
        let origin = url.origin().ascii_serialization();
        Peer {
            session: sessions.entry(origin).or_default().clone(),
            headers: HeaderMap::new(),
            renewal: None,
        }
    }

    /// Some registries answer an expired login with 403. After a redirect, that status more likely
    /// means that a signed URL has expired.
    fn refuses_login(&self, response: &Response, resource: RegistryResource) -> bool {
        match response.status() {
            StatusCode::UNAUTHORIZED => true,
            StatusCode::FORBIDDEN => *response.url() == self.url_of(resource),
            _ => false,
        }
    }

    fn url_of(&self, resource: RegistryResource) -> Url {
        let api = self.endpoint.base.path().trim_end_matches('/');
        let repository = &self.image.repository;
        let path = match resource {
            RegistryResource::Tag(reference) | RegistryResource::Manifest(reference) => {
                format!("{api}/{repository}/manifests/{reference}")
            }
            RegistryResource::Blob(digest) => format!("{api}/{repository}/blobs/{digest}"),
        };

        let mut url = self.endpoint.base.clone();
        url.set_path(&path);
        // A mirror may serve several registries, so containerd tells it which one is meant.
        if self.endpoint.host() != self.image.host() {
            url.query_pairs_mut()
                .append_pair("ns", &self.image.registry);
        }
        url
    }
}

fn refuses_method(error: &RegistryError) -> bool {
    matches!(
        error.status(),
        Some(StatusCode::METHOD_NOT_ALLOWED | StatusCode::NOT_IMPLEMENTED)
    )
}
