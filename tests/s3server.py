"""moto's S3 server on loopback, behind a layer that records requests and can misbehave."""

import secrets
import threading
from dataclasses import dataclass

from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET, TOKEN = "AKIAHUSHHUSHKEY", "hushhush/secret", "hushhush-session"


@dataclass
class Seen:
    method: str
    path: str
    query: str
    headers: dict


def refusal(status, code, **headers):
    """S3 quotes the request's credentials in its errors, as this does."""
    body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId><Token-0>{TOKEN}</Token-0></Error>"
    return Response(body, status, {name.replace("_", "-"): value for name, value in headers.items()})


class _Quiet(WSGIRequestHandler):
    def log(self, *arguments):
        pass


class S3Server:
    """`meddle(request, answer)` gives the reply, and `answer()` is moto's."""

    def __init__(self):
        import boto3
        from moto.server import create_backend_app

        self._moto = create_backend_app("s3")
        self.reset()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True, request_handler=_Quiet)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint)

    def reset(self):
        self.seen, self.sent, self.meddle = [], 0, lambda request, answer: answer()

    def close(self):
        self._server.shutdown()

    def add(self, files, versioned=False, public=False):
        """A new bucket with these files."""
        bucket, rights = f"runs-{secrets.token_hex(4)}", {"ACL": "public-read"} if public else {}
        self.client.create_bucket(Bucket=bucket, **rights)
        if versioned:
            self.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
        for key, content in files.items():
            self.client.put_object(Bucket=bucket, Key=key, Body=content, **rights)
        self.reset()
        return bucket

    def _serve(self, environ, start_response):
        request = Request(environ)
        self.seen.append(Seen(request.method, request.path, request.query_string.decode(), dict(request.headers)))
        reply = self.meddle(request, lambda: Response.from_app(self._moto, environ, buffered=True))
        if reply.status_code == 206:
            self.sent += reply.content_length
        return reply(environ, start_response)
