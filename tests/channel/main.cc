// The suite, or with --victim the client that a round kills or stops. That cannot be a plain fork,
// as the suite's process may have used a GPU.
#include <iostream>

#include <gmock/gmock.h>

#include "tests/channel/round.h"

int main(int count, char** arguments) {
  try {
    if (count == 6 && std::string_view(arguments[1]) == "--victim") {
      return attnd::test::RunVictim(attnd::test::Round(std::stoi(arguments[2])), arguments[3],
                                    std::stoi(arguments[4]), arguments[5]);
    }
    testing::InitGoogleMock(&count, arguments);
    return RUN_ALL_TESTS();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
