"""The broker's configuration: whole for the one that `up` runs, or the part to add to a broker of the user's."""

import json
from pathlib import Path

from acclimate.utils import filesystem
from cloud_hub.security.broker_admin import Broker
from cloud_hub.security.certificate_authority import Authority
from cloud_hub.settings import HubSettings
from schemas.topics import MAX_PACKET_BYTES

MOSQUITTO_LISTENER = """\
listener {port} {address}
allow_anonymous false
acl_file {acl}
cafile {ca}
crlfile {crl}
certfile {certificate}
keyfile {key}
require_certificate true
use_identity_as_username true
# Without this, one device could throw another off by taking its client id.
use_username_as_clientid true
# Without this, a round trip takes 88 ms instead of 0.4.
set_tcp_nodelay true
"""

OWN_MOSQUITTO = """\
# Written by Acclimate at each start. Changes are lost.
# Started by root, it would else become a user that cannot read these files.
user root
max_packet_size {max_packet}
max_queued_messages 20000
max_queued_bytes 67108864
log_type error
log_type warning
connection_messages false

"""

THEIR_MOSQUITTO = """\
# Add this to Mosquitto 2's configuration, after `per_listener_settings true`.
# Any max_packet_size must be at least {max_packet}. The ACLs of your other listeners must deny acclimate/#.
"""

THEIR_EMQX = """\
# Add this to EMQX 5's configuration.
zones.acclimate.mqtt {{
  peer_cert_as_username = cn
  peer_cert_as_clientid = cn
  max_packet_size = {max_packet}
  max_mqueue_len = 20000
}}

listeners.ssl.acclimate {{
  bind = "{address}:{port}"
  zone = acclimate
  enable_authn = false
  ssl_options {{
    cacertfile = {ca}
    certfile = {certificate}
    keyfile = {key}
    verify = verify_peer
    fail_if_no_peer_cert = true
  }}
}}

# Put the rules of this file before your own. They go by user name, so your other listeners must not let a
# client choose the name of a device, or one that starts with "acclimate:".
# authorization.sources = [{{type = file, path = {acl}}}]
"""


def write_own(folder: Path, settings: HubSettings, authority: Authority) -> Path:
    return _write(folder / "broker/mosquitto.conf", OWN_MOSQUITTO + MOSQUITTO_LISTENER, settings, authority)


def write_theirs(folder: Path, settings: HubSettings, authority: Authority) -> Path:
    template = THEIR_EMQX if settings.broker.kind == "emqx" else THEIR_MOSQUITTO + MOSQUITTO_LISTENER
    return _write(folder / f"broker/add-to-{settings.broker.kind}.conf", template, settings, authority)


def _write(path: Path, template: str, settings: HubSettings, authority: Authority) -> Path:
    broker, theirs = Broker(path.parents[1], settings, authority), settings.broker
    paths = {
        "acl": broker.acl_file,
        "crl": broker.crl_file,
        "ca": authority.ca_file,
        "certificate": "/path/to/your/broker.crt" if theirs.ca else authority.server_certificate,
        "key": "/path/to/your/broker.key" if theirs.ca else authority.server_key,
    }
    spell = json.dumps if theirs.kind == "emqx" else str
    elsewhere = theirs.host not in (None, "localhost", settings.local_address)
    address = "0.0.0.0" if elsewhere else settings.bind_address
    spelt = {name: spell(str(each)) for name, each in paths.items()}
    filesystem.write(path, template.format(max_packet=MAX_PACKET_BYTES, port=theirs.port, address=address, **spelt))
    return path
