//! An in-memory S3 server on loopback, with injectable faults.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    time::Duration,
};

use crate::harness::Tusk;

/// A throttled body moves this many bytes in each `THROTTLE_INTERVAL`, which is 5 MiB/s.
const THROTTLE_BYTES: usize = 256 << 10;
const THROTTLE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    /// By lowercase name.
    pub headers: HashMap<String, String>,
}

impl Request {
    pub fn matches(&self, method: &str, target_fragment: &str) -> bool {
        self.method == method && self.target.contains(target_fragment)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Responds with 503.
    Unavailable,
    /// Reads the request, and neither applies it nor responds.
    Hang,
    /// Applies the request, and never responds.
    HangAfterApplying,
    /// Sends half of the response body, and no more.
    HangInResponseBody,
    /// Throttles both bodies.
    Throttle,
    /// Treats a create-only put as a plain one.
    IgnoreCondition,
}

type FaultSelector = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
struct State {
    /// By path, which starts with the bucket's name.
    objects: BTreeMap<String, Vec<u8>>,
    requests: Vec<Request>,
    fault_selector: Option<FaultSelector>,
    fault_count: usize,
}

struct Response {
    status: u16,
    content_range: Option<String>,
    body: Vec<u8>,
}

impl Response {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, content_range: None, body: body.into() }
    }
}

pub struct MockBucket {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockBucket {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared_state = state.clone();
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let state = shared_state.clone();
                std::thread::spawn(move || serve_connection(&connection, &state));
            }
        });
        Self { endpoint, state }
    }

    /// Returns a test directory whose store is in this bucket.
    pub fn create_tusk(&self) -> Tusk {
        let mut tusk = Tusk::on_folder();
        tusk.store = "s3://bucket/store".into();
        tusk.env = vec![
            ("AWS_ENDPOINT_URL", self.endpoint.clone()),
            ("AWS_ACCESS_KEY_ID", "store-key".into()),
            ("AWS_SECRET_ACCESS_KEY", "store-secret".into()),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_DISABLE_BULK_DELETE", "true".into()),
            ("AWS_UNSIGNED_PAYLOAD", "true".into()),
        ];
        tusk
    }

    /// Lets `selector` choose the fault of each later request.
    pub fn inject_faults(&self, selector: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state.lock().unwrap().fault_selector = Some(Box::new(selector));
    }

    /// Gives `fault` to the next request with `method` whose target contains `target_fragment`.
    pub fn inject_one_fault(
        &self,
        method: &'static str,
        target_fragment: &'static str,
        fault: Fault,
    ) {
        let mut remaining_fault = Some(fault);
        self.inject_faults(move |request| {
            remaining_fault.take_if(|_| request.matches(method, target_fragment))
        });
    }

    pub fn get_fault_count(&self) -> usize {
        self.state.lock().unwrap().fault_count
    }

    pub fn list_requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    pub fn get_objects(&self) -> BTreeMap<String, Vec<u8>> {
        self.state.lock().unwrap().objects.clone()
    }
}

impl State {
    fn record_request(&mut self, request: &Request) -> Option<Fault> {
        self.requests.push(request.clone());
        let fault = self.fault_selector.as_mut()?(request)?;
        self.fault_count += 1;
        Some(fault)
    }

    fn apply_request(&mut self, request: &Request, body: Vec<u8>) -> Response {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        match (request.method.as_str(), self.objects.get(path)) {
            ("PUT", Some(_)) if request.headers.contains_key("if-none-match") => {
                Response::new(412, "")
            }
            ("PUT", _) => {
                self.objects.insert(path.into(), body);
                Response::new(200, "")
            }
            ("DELETE", _) => {
                self.objects.remove(path);
                Response::new(204, "")
            }
            _ if query.contains("list-type") => self.list_objects(path, query),
            (_, Some(object)) => read_object(object, request.headers.get("range")),
            (_, None) => Response::new(404, ""),
        }
    }

    fn list_objects(&self, bucket_path: &str, query: &str) -> Response {
        let query = query.replace("%2F", "/");
        let parameters: HashMap<_, _> =
            query.split('&').filter_map(|pair| pair.split_once('=')).collect();
        let start_after = parameters.get("start-after").copied().unwrap_or_default();

        let mut xml = String::from("<ListBucketResult>");
        for (path, object) in &self.objects {
            let Some(key) = path.strip_prefix(&format!("{bucket_path}/")) else { continue };
            if key.starts_with(parameters["prefix"]) && key > start_after {
                xml += &format!(
                    "<Contents><Key>{key}</Key><Size>{}</Size><LastModified>2027-01-01T00:00:00Z</LastModified></Contents>",
                    object.len()
                );
            }
        }
        Response::new(200, xml + "</ListBucketResult>")
    }
}

fn read_object(object: &[u8], range: Option<&String>) -> Response {
    let Some(range) = range else { return Response::new(200, object) };
    let (first, last) = range.trim_start_matches("bytes=").split_once('-').unwrap();
    let first: usize = first.parse().unwrap();
    let last = last.parse::<usize>().unwrap().min(object.len() - 1);
    let content_range = Some(format!("bytes {first}-{last}/{}", object.len()));
    Response { content_range, ..Response::new(206, &object[first..=last]) }
}

fn read_request_head(reader: &mut impl BufRead) -> io::Result<Request> {
    let mut lines = reader.lines();
    let request_line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let words: Vec<_> = request_line.split(' ').collect();
    let mut headers = HashMap::new();
    for line in lines {
        let line = line?;
        let Some((name, value)) = line.split_once(": ") else { break };
        headers.insert(name.to_lowercase(), value.to_owned());
    }
    Ok(Request { method: words[0].into(), target: words[1].into(), headers })
}

fn throttle_chunk(fault: Option<Fault>) {
    if fault == Some(Fault::Throttle) {
        std::thread::sleep(THROTTLE_INTERVAL);
    }
}

fn write_response(
    mut connection: &TcpStream,
    request: &Request,
    response: &Response,
    fault: Option<Fault>,
) -> io::Result<()> {
    let mut head = format!(
        "HTTP/1.1 {} Status\r\nContent-Length: {}\r\nETag: \"1\"\r\nLast-Modified: Fri, 01 Jan 2027 00:00:00 GMT\r\n",
        response.status,
        response.body.len()
    );
    if let Some(content_range) = &response.content_range {
        head += &format!("Content-Range: {content_range}\r\n");
    }
    connection.write_all(format!("{head}\r\n").as_bytes())?;

    let sent_length = match fault {
        _ if request.method == "HEAD" => 0,
        Some(Fault::HangInResponseBody) => response.body.len() / 2,
        _ => response.body.len(),
    };
    for chunk in response.body[..sent_length].chunks(THROTTLE_BYTES) {
        throttle_chunk(fault);
        connection.write_all(chunk)?;
    }
    Ok(())
}

/// Serves requests until the client closes `connection`, which is also what ends a hang.
fn serve_connection(connection: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let mut reader = BufReader::new(connection);
    loop {
        let mut request = read_request_head(&mut reader)?;
        let fault = state.lock().unwrap().record_request(&request);
        let body_length =
            request.headers.get("content-length").map_or(0, |text| text.parse().unwrap());
        let mut body = vec![0; body_length];
        for chunk in body.chunks_mut(THROTTLE_BYTES) {
            throttle_chunk(fault);
            reader.read_exact(chunk)?;
        }

        if fault == Some(Fault::IgnoreCondition) {
            request.headers.remove("if-none-match");
        }
        let response = match fault {
            Some(Fault::Hang) => continue,
            Some(Fault::Unavailable) => Response::new(503, ""),
            _ => state.lock().unwrap().apply_request(&request, body),
        };
        if fault != Some(Fault::HangAfterApplying) {
            write_response(connection, &request, &response, fault)?;
        }
    }
}
