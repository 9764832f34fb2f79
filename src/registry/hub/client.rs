//! Requests to the hub, and to the hosts that it redirects to.
//!
//! Only a request to the hub's own host carries the token, and only that waits for the quota.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use reqwest::{
    Client, Method, Response, Url,
    header::{AUTHORIZATION, HeaderMap, LINK},
};

use super::{HubAccess, HubEndpoint, HubRefusal, quota::Bucket};
use crate::registry::{
    RegistryError,
    endpoint_client::RegistryResponse,
    redirect::{self, Arrival, is_same_host, location_of},
    retry::with_retries,
    transport::{ConnectionSettings, read_document},
};

pub struct HubClient {
    access: HubAccess,
    http: Client,
    /// Set once the endpoint has shown that it has no storage to redirect to, as a mirror may not.
    serves_large_files: AtomicBool,
}

/// One answer of the hub's API.
pub struct Page {
    pub body: Vec<u8>,
    pub next: Option<Url>,
}

impl HubClient {
    pub fn new(access: HubAccess) -> Result<Self, RegistryError> {
        Ok(Self {
            http: access.transport.client(&ConnectionSettings::default())?,
            access,
            serves_large_files: AtomicBool::new(false),
        })
    }

    pub fn endpoint(&self) -> &HubEndpoint {
        &self.access.endpoint
    }

    /// The error for a gated repository. Its advice depends on whether there is a token.
    pub fn gated(&self) -> RegistryError {
        let has_token = self.access.token.is_some();
        HubRefusal::Gated { has_token }.into()
    }

    pub async fn page(&self, url: &Url) -> Result<Page, RegistryError> {
        with_retries(|| self.try_page(url)).await
    }

    async fn try_page(&self, url: &Url) -> Result<Page, RegistryError> {
        let answer = self.get(url, &HeaderMap::new(), Bucket::Api).await?;
        let next = next_page(&answer.response);
        let body = read_document(answer.response).await?;
        Ok(Page { body, next })
    }

    fn is_hub(&self, url: &Url) -> bool {
        is_same_host(&self.access.endpoint.0, url)
    }

    /// Follows redirects until a request succeeds.
    async fn get(
        &self,
        start: &Url,
        headers: &HeaderMap,
        bucket: Bucket,
    ) -> Result<RegistryResponse, RegistryError> {
        let host = self.access.endpoint.0.authority();
        let send = |url| async move { self.send(Method::GET, &url, headers, bucket).await };
        let Arrival { response, redirect } = redirect::follow(start, host, send).await?;
        Ok(RegistryResponse {
            response,
            method: Method::GET,
            redirect,
        })
    }

    /// Sends one request. The response is a success, or a redirect with a location.
    async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: &HeaderMap,
        bucket: Bucket,
    ) -> Result<Response, RegistryError> {
        let is_hub = self.is_hub(url);
        let mut headers = headers.clone();
        if is_hub {
            self.access.quota.wait_for(bucket).await;
            if let Some(token) = &self.access.token {
                headers.insert(AUTHORIZATION, token.header());
            }
        }
        let request = self.http.request(method, url.clone());
        let response = request.headers(headers).send().await?;
        if is_hub {
            self.access.quota.note(bucket, &response);
        }

        if response.status().is_success() || location_of(&response).is_some() {
            return Ok(response);
        }
        let has_token = self.access.token.is_some();
        match HubRefusal::of(&response, has_token) {
            Some(refusal) if is_hub => Err(refusal.into()),
            _ => Err(RegistryError::from_status(&response)),
        }
    }
}

/// One file of one commit, for a [`Blob`](crate::registry::Blob) to read.
pub struct HubFile {
    pub(super) client: Arc<HubClient>,
    pub(super) url: Url,
    /// Whether git holds only a pointer to it, so that the hub keeps it in its storage.
    pub(super) is_large: bool,
}

impl HubFile {
    pub fn host(&self) -> &str {
        self.url.authority()
    }

    pub fn is_hub_url(&self, url: &Url) -> bool {
        self.client.is_hub(url)
    }

    pub fn stall_timeout(&self) -> Duration {
        self.client.access.transport.stall_timeout
    }

    /// Asks the hub for the file.
    pub async fn get(&self, headers: &HeaderMap) -> Result<RegistryResponse, RegistryError> {
        let Some(location) = self.locate().await? else {
            return self.get_at(&self.url, headers).await;
        };
        let mut answer = self.get_at(&location, headers).await?;
        answer.redirect.get_or_insert(location);
        Ok(answer)
    }

    /// Asks for the file at a URL that the hub has redirected to.
    pub async fn get_at(
        &self,
        url: &Url,
        headers: &HeaderMap,
    ) -> Result<RegistryResponse, RegistryError> {
        self.client.get(url, headers, Bucket::Files).await
    }

    /// Where a large file is stored. As in the hub's own client, the question is a HEAD with no
    /// range, so that the signed URL in the answer is for the whole file.
    async fn locate(&self) -> Result<Option<Url>, RegistryError> {
        let client = &self.client;
        if !self.is_large || client.serves_large_files.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let no_headers = HeaderMap::new();
        let asking = client.send(Method::HEAD, &self.url, &no_headers, Bucket::Files);
        let location = location_of(&asking.await?);
        if location.is_none() {
            client.serves_large_files.store(true, Ordering::Relaxed);
        }
        Ok(location)
    }
}

/// The URL in `Link: <URL>; rel="next"`.
fn next_page(response: &Response) -> Option<Url> {
    let headers = response.headers().get_all(LINK).iter();
    let mut links = headers
        .filter_map(|header| header.to_str().ok())
        .flat_map(|header| header.split('<'))
        .filter_map(|link| link.split_once('>'));
    let (target, _) = links.find(|(_, parameters)| {
        let parameters = parameters.replace(['"', ' '], "");
        parameters.split([';', ',']).any(|it| it == "rel=next")
    })?;
    response.url().join(target).ok()
}
