// attnd: the server, with this machine's devices.
#include "server/engine/devices/devices.h"
#include "server/run_server.h"

int main(int argc, char** argv) { return attnd::RunServer(argc, argv, attnd::engine::OpenDevices); }
