//! Pulls through CRI, as the kubelet does.

use tonic::{client::Grpc, transport::Endpoint};

use crate::Node;

#[derive(prost::Message)]
struct PullImageRequest {
    #[prost(message, tag = "1")]
    image: Option<ImageSpec>,
    #[prost(message, tag = "2")]
    auth: Option<AuthConfig>,
}

#[derive(prost::Message)]
struct ImageSpec {
    #[prost(string, tag = "1")]
    image: String,
}

#[derive(prost::Message)]
struct AuthConfig {
    #[prost(string, tag = "1")]
    username: String,
    #[prost(string, tag = "2")]
    password: String,
}

impl Node {
    /// Pulls `name` with the daemon's own settings, and with the `login` that a kubelet would pass.
    pub fn cri_pull(&self, name: &str, login: Option<(&str, &str)>) -> Result<(), String> {
        let auth = login.map(|(user, password)| AuthConfig {
            username: user.into(),
            password: password.into(),
        });
        let request = PullImageRequest { image: Some(ImageSpec { image: name.into() }), auth };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let endpoint =
                Endpoint::from_shared(format!("unix://{}", self.socket.display())).unwrap();
            let mut client = Grpc::new(endpoint.connect().await.unwrap());
            client.ready().await.unwrap();
            let method = "/runtime.v1.ImageService/PullImage".parse().unwrap();
            let codec = tonic_prost::ProstCodec::<_, ()>::default();
            let answer = client.unary(tonic::Request::new(request), method, codec).await;
            answer.map(drop).map_err(|status| status.message().into())
        })
    }
}
