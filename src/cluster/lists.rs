//! Lists objects a page at a time, and reads single pods.

use kube::{api::ListParams, core::Request};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::{Cluster, ClusterError, on_node, page, request};
use crate::model::{catalog::ObjectName, node::Node};

const PAGE: u32 = 500;

impl Cluster {
    /// Lists all objects at `path`. To save memory, only what `keep` makes of each one is kept.
    pub(super) async fn paged<K: DeserializeOwned, T>(
        &self,
        action: &'static str,
        path: &str,
        fields: Option<&str>,
        mut keep: impl FnMut(K) -> T,
    ) -> Result<Vec<T>, ClusterError> {
        let start_fetch = |token: Option<String>| {
            let mut params = ListParams::default().limit(PAGE);
            params.field_selector = fields.map(String::from);
            params.continue_token = token;
            let cluster = self.clone();
            let path = path.to_owned();
            let fetch = async move { request(action, cluster.fetch_page(&path, &params)).await };
            AbortOnDropHandle::new(tokio::spawn(fetch))
        };

        let failure = |error| ClusterError::requesting(action, error);
        let mut kept = Vec::new();
        let mut next = Some(start_fetch(None));
        while let Some(fetch) = next.take() {
            let json = fetch
                .await
                .map_err(|error| failure(kube::Error::Service(error.into())))??;
            let continue_with = |token| next = Some(start_fetch(Some(token)));
            let items = page::read(&json, continue_with).map_err(failure)?;
            kept.extend(items.into_iter().map(&mut keep));
        }
        Ok(kept)
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, ClusterError> {
        self.paged("list Nodes", "/api/v1/nodes", None, |node| node)
            .await
    }

    /// The pods that have not finished: those of one node, or all, Pending ones too.
    pub async fn pods<P: DeserializeOwned, T>(
        &self,
        node: Option<&str>,
        keep: impl FnMut(P) -> T,
    ) -> Result<Vec<T>, ClusterError> {
        let mut fields = "status.phase!=Succeeded,status.phase!=Failed".to_owned();
        if let Some(name) = node {
            fields = format!("{fields},{}", on_node(name));
        }
        self.paged("list pods", "/api/v1/pods", Some(&fields), keep)
            .await
    }

    pub async fn pod(&self, pod: &ObjectName) -> Result<Value, ClusterError> {
        let get = async {
            let pods = Request::new(format!("/api/v1/namespaces/{}/pods", pod.namespace));
            let call = pods.get(&pod.name, &Default::default());
            self.client
                .request(call.map_err(kube::Error::BuildRequest)?)
                .await
        };
        request("read the pod", get).await
    }

    /// The namespace of the kubeconfig's context, or of the pod that this runs in.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }
}
