// Runs the project's own binaries, which lie beside the test's.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <sys/types.h>

namespace attnd::test {

// A folder that is removed with the object.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  // Writes a file, making its folders, and returns its path.
  std::string Write(const std::string& name, const std::string& content) const;
  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

std::string ReadFile(const std::filesystem::path& path);

// Polls until `condition` holds. Gives up after two minutes, which only a hang should reach.
bool Eventually(const std::function<bool()>& condition);

// The child has `environment` in place of the test's ATTND_* variables. It is killed with the
// object.
class Process {
 public:
  Process(const std::string& binary, std::vector<std::string> arguments,
          std::vector<std::string> environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  void Signal(int signal);
  pid_t pid() const { return pid_; }
  bool Running();
  // The exit status, or -1 after a signal or a hang.
  int Wait();
  std::string out() const { return ReadFile(files_.path() / "out"); }
  std::string err() const { return ReadFile(files_.path() / "err"); }

 private:
  TempDir files_;
  pid_t pid_ = -1;
  int status_ = -1;
};

struct HttpReply {
  int code = 0;  // 0 when nothing listens.
  std::string body;
};

// attnd on free loopback ports. The constructor returns once it serves, and throws if it does not.
class ServerProcess : public Process {
 public:
  explicit ServerProcess(const std::vector<std::string>& arguments = {"--device", "cpu"},
                         const std::vector<std::string>& environment = {},
                         const std::string& binary = "attnd");
  ~ServerProcess();

  const std::string& address() const { return address_; }
  int metrics_port() const { return metrics_port_; }
  HttpReply Get(const std::string& path) const;

 private:
  std::string address_;
  int metrics_port_ = 0;
};

// The value of one series in Prometheus's text format, or -1.
double MetricValue(const std::string& text, const std::string& series);

}  // namespace attnd::test
