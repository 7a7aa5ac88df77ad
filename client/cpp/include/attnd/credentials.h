// How a client and its servers know each other.
#pragma once

#include <string>

namespace attnd::client {

// An empty field is off. Any of the first four turns TLS on. Files are read again while the client
// runs, so they can be replaced in place. What is wrong with them is the error of each call.
struct Credentials {
  // From ATTND_CLIENT_CA, _CERT, _KEY, _SERVER_NAME, _TOKEN and _TOKEN_FILE.
  static Credentials FromEnvironment();

  // A PEM file of the authorities that may sign a server's certificate. The default is the
  // system's.
  std::string ca;
  // PEM files of the client's own certificate and key, for mutual TLS.
  std::string cert;
  std::string key;
  // The name that a server's certificate must have. The default is the target's first host.
  std::string server_name;

  // A bearer token, or a file that holds one. Without TLS it travels in the clear.
  std::string token;
  std::string token_file;

  // An ATTND_CLIENT_* variable that means nothing. It may be a misspelt one, so calls are refused.
  std::string unknown_variable;
};

}  // namespace attnd::client
